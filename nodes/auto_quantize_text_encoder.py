"""The Auto Quantize Text Encoder node, which chooses a size, calibrates and quantizes a text encoder in one step."""

from typing import Any

from comfy_api.latest import io

from quant_core.calibration import Calibration

from .host.jobs.auto.flow import auto_quantize
from .host.jobs.auto.job import AutoRequest
from .host.jobs.auto.runners import EncoderRunner
from .host.jobs.calibrate import with_public_twin
from .host.text_encoders import with_patcher
from .ui import inputs
from .ui.panel import with_report


class AutoQuantizeTextEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreAutoQuantizeTextEncoder",
            display_name="Auto Quantize Text Encoder",
            search_aliases=["quantize clip", "quantize t5", "shrink text encoder", "fit my card"],
            category=inputs.CATEGORY,
            description="Calibrates and quantizes a text encoder to save memory, and caches the result for the next "
            "start.",
            inputs=[
                io.Clip.Input(
                    "clip",
                    tooltip="A float or 8-bit text encoder from ComfyUI's own loaders or from Load Prequantized Text "
                    "Encoder. Other packs' GGUF loaders do not work here.",
                ),
                inputs.auto_size_input("0 chooses int8, or less if memory is short."),
                io.String.Input(
                    "prompts",
                    default="",
                    multiline=True,
                    optional=True,
                    placeholder="Your own prompts to calibrate on, one per line. Leave empty to use the built-in ones.",
                    tooltip="Give a hundred or more prompts, one per line. If it is empty, the node uses its built-in "
                    "prompts, which a language model wrote.",
                ),
                inputs.fixed_rules_input(),
                inputs.auto_cache_input(),
                inputs.auto_stock_input(),
                inputs.recalibrate_input(),
            ],
            outputs=[
                io.Clip.Output(tooltip=inputs.QUANTIZED_OUTPUT_HELP),
                inputs.report_output(),
                inputs.calibration_output(),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls,
        clip: Any,
        size_gb: float = 0.0,
        prompts: str = "",
        rules: Any = None,
        cache: Any = None,
        stock_formats_only: bool = False,
        recalibrate: bool = False,
    ) -> io.NodeOutput:
        size, runner = inputs.size_or_zero(size_gb), EncoderRunner(clip, inputs.lines_of(prompts))
        request = AutoRequest(
            runner, size, inputs.with_node_titles(rules), None, cache, stock_formats_only, recalibrate
        )
        patcher, report, calibration = auto_quantize(request)
        if isinstance(calibration, Calibration):
            calibration = with_public_twin(calibration, clip)
        return with_report(with_patcher(clip, patcher), report, calibration)
