"""Quantize Model."""

from typing import Any

from comfy_api.latest import io

from quant_core.planning import Recipe

from .host.jobs.quantize import quantize
from .ui import inputs
from .ui.panel import with_report


class QuantizeModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreQuantizeModel",
            display_name="Quantize Model",
            search_aliases=["quantise", "compress", "shrink model", "low vram", "int8", "fp8", "nvfp4", "nf4"],
            category=inputs.CATEGORY,
            description="Makes a smaller copy of a diffusion model, and reports what that cost in each layer.",
            inputs=[
                io.Model.Input("model", tooltip="It is not changed. LoRAs that it has are merged in before rounding."),
                *inputs.quantize_inputs(),
                inputs.cache_input(),
            ],
            hidden=list(inputs.HIDDEN),
            outputs=[
                io.Model.Output(tooltip="LoRAs that are added to it apply at full strength."),
                inputs.report_output(),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        target_modules: str = "",
        exclude_modules: str = "",
        protect_sensitive: bool = True,
        compute_device: str = "auto",
        method: dict[str, Any] | None = None,
        rules: Any = None,
        calibration: Any = None,
        cache: Any = None,
    ) -> io.NodeOutput:
        rule = inputs.parse_rule(inputs.as_sent(cls, method), target_modules, exclude_modules)
        recipe = Recipe(rule, rules or (), protect_sensitive)
        patcher, report = quantize(model, recipe, inputs.on_cpu(compute_device), calibration, cache)
        return with_report(patcher, report)
