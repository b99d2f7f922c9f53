"""The Quantize Model node, which quantizes a diffusion model with a chosen method."""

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
            description="Makes a quantized copy of a diffusion model with the method that you choose.",
            inputs=[
                io.Model.Input(
                    "model", tooltip="A float or fp8 model. Its LoRAs are merged in before it is quantized."
                ),
                *inputs.quantize_inputs(),
                inputs.cache_input(),
            ],
            hidden=list(inputs.HIDDEN),
            outputs=[
                io.Model.Output(tooltip=inputs.QUANTIZED_OUTPUT_HELP),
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
        recipe = Recipe(rule, inputs.with_node_titles(rules), protect_sensitive)
        patcher, report = quantize(model, recipe, inputs.on_cpu(compute_device), calibration, cache)
        return with_report(patcher, report)
