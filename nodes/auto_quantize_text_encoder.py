"""Auto Quantize Text Encoder."""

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
            description="Makes the best text encoder that fits this card, and keeps it for the next start.",
            inputs=[
                io.Clip.Input("clip", tooltip="From any loader, after any LoRAs. It is not changed."),
                inputs.auto_size_input(),
                io.String.Input(
                    "prompts",
                    default="",
                    multiline=True,
                    optional=True,
                    placeholder="Your own prompts to calibrate on, one a line. Leave it empty to use the pack's.",
                    tooltip="One a line, and a hundred or more. Empty means the pack's model-written ones.",
                ),
                inputs.rules_input("Rules to keep. Only the layers that they leave free are planned."),
                inputs.auto_cache_input(),
                inputs.auto_stock_input(),
                inputs.recalibrate_input(),
            ],
            outputs=[
                io.Clip.Output(tooltip="LoRAs that are added to it apply at full strength."),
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
        request = AutoRequest(runner, size, rules or (), None, cache, stock_formats_only, recalibrate)
        patcher, report, calibration = auto_quantize(request)
        if isinstance(calibration, Calibration):
            calibration = with_public_twin(calibration, clip)
        return with_report(with_patcher(clip, patcher), report, calibration)
