"""The Mixed Quant Rules node, which adds one rule that gives some layers a method of their own."""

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
            description="Gives some layers a method of their own. Each node is one rule, and rules must not overlap.",
            inputs=[
                *inputs.name_inputs(
                    "Layers that this rule skips. They get another rule's method, or the quantize node's. To leave "
                    "them in float, give them a rule with the method keep."
                ),
                inputs.method_input(with_keep=True),
                inputs.rules_input("From another Mixed Quant Rules node, to chain several rules."),
            ],
            hidden=list(inputs.HIDDEN),
            outputs=[
                inputs.Rules.Output(
                    "rules", tooltip="For a node that quantizes, for Fit to Memory, or for the next rule."
                )
            ],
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
        if node_id := getattr(getattr(cls, "hidden", None), "unique_id", None):
            rule = replace(rule, node=node_id)  # `inputs.with_node_titles` turns it into the title.
        return io.NodeOutput((*(rules or ()), rule))
