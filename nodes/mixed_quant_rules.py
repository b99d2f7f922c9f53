"""Mixed Quant Rules."""

from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from .ui import inputs


class MixedQuantRules(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreMixedQuantRules",
            display_name="Mixed Quant Rules",
            search_aliases=["mixed precision", "per layer", "keep layers", "quantization recipe"],
            category=inputs.CATEGORY,
            description="Gives some layers a method of their own. Chain one node a rule; rules must not overlap.",
            inputs=[
                *inputs.name_inputs(
                    "Layers that this rule passes over. Another rule or the quantize node's own method then takes "
                    "them; to leave them in float, give them a rule with the method keep."
                ),
                inputs.method_input(with_keep=True),
                inputs.rules_input("The rules so far."),
            ],
            hidden=list(inputs.HIDDEN),
            outputs=[inputs.Rules.Output("rules", tooltip="For Quantize Model, or for the next rule.")],
        )

    @classmethod
    def execute(
        cls,
        target_modules: str = "",
        exclude_modules: str = "",
        method: dict[str, Any] | None = None,
        rules: Any = None,
    ) -> io.NodeOutput:
        rule = inputs.parse_rule(inputs.as_sent(cls, method), target_modules, exclude_modules, True)
        if node := getattr(getattr(cls, "hidden", None), "unique_id", None):
            rule = replace(rule, origin=f"Mixed Quant Rules #{node}")
        return io.NodeOutput((*(rules or ()), rule))
