"""The Quantize Text Encoder node, which quantizes text encoders with a chosen method."""

from typing import Any

from comfy_api.latest import io

from quant_core.planning import Recipe

from .host.jobs.quantize import quantize
from .host.text_encoders import with_patcher
from .ui import inputs
from .ui.panel import with_report


class QuantizeTextEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreQuantizeTextEncoder",
            display_name="Quantize Text Encoder",
            search_aliases=["quantize clip", "quantize t5", "compress text encoder"],
            category=inputs.CATEGORY,
            description="Makes a quantized copy of one or more text encoders. That saves memory, but not time.",
            inputs=[
                io.Clip.Input(
                    "clip", tooltip="A float or fp8 text encoder. Its LoRAs are merged in before it is quantized."
                ),
                *inputs.quantize_inputs(),
                inputs.cache_input(),
            ],
            hidden=list(inputs.HIDDEN),
            outputs=[
                io.Clip.Output(tooltip=inputs.QUANTIZED_OUTPUT_HELP),
                inputs.report_output(),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls,
        clip: Any,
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
        patcher, report = quantize(clip.patcher, recipe, inputs.on_cpu(compute_device), calibration, cache)
        return with_report(with_patcher(clip, patcher), report)
