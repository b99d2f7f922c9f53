"""Auto Quantize."""

from typing import Any

from comfy_api.latest import io

from .host.jobs.auto.flow import auto_quantize
from .host.jobs.auto.job import AutoRequest
from .host.jobs.auto.runners import DiffusionRunner
from .ui import inputs
from .ui.panel import with_report


class AutoQuantize(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreAutoQuantize",
            display_name="Auto Quantize",
            search_aliases=["quantize", "quantise", "fit my card", "low vram", "shrink model", "4-bit"],
            category=inputs.CATEGORY,
            description="Makes the best model that fits this card, and keeps it for the next start.",
            inputs=[
                io.Model.Input("model", tooltip="From any loader, after any LoRAs. It is not changed."),
                inputs.auto_size_input(),
                io.Clip.Input(
                    "clip",
                    optional=True,
                    tooltip="The model's text encoder. With it the node calibrates, which takes minutes once, and "
                    "loses far less.",
                ),
                io.Conditioning.Input(
                    "positive",
                    optional=True,
                    tooltip="In place of the shipped prompts, for edit and image-to-video models. Without clip, "
                    "another prompt here calibrates again.",
                ),
                io.Conditioning.Input("negative", optional=True, tooltip="In place of an empty negative prompt."),
                io.Latent.Input(
                    "latent_image",
                    optional=True,
                    tooltip="The size to calibrate at, and to leave room on the card for.",
                ),
                io.Sigmas.Input(
                    "sigmas",
                    optional=True,
                    tooltip="The schedule to calibrate on. "
                    "Without it, each of Wan 2.2's two models gets its part, if its file's name says high or low.",
                ),
                inputs.rules_input("Rules to keep. Only the layers that they leave free are planned."),
                inputs.Calibration.Input("calibration", optional=True, tooltip="One to use in place of its own."),
                inputs.auto_cache_input(),
                inputs.effort_input(),
                inputs.auto_stock_input(),
                io.Int.Input(
                    "steps",
                    default=0,
                    min=0,
                    max=10000,
                    optional=True,
                    advanced=True,
                    tooltip="For calibrating. 0 is what suits the model's family.",
                ),
                io.Float.Input(
                    "cfg",
                    default=0.0,
                    min=0.0,
                    max=100.0,
                    step=0.1,
                    round=0.01,
                    optional=True,
                    advanced=True,
                    tooltip="For calibrating. 0 is what suits the model's family, or 1 if it has a LoRA.",
                ),
                inputs.recalibrate_input(),
                io.Model.Input(
                    "compare_with",
                    optional=True,
                    tooltip="Another version of the model, such as a GGUF. The report says which of the two is closer "
                    "to the source.",
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="LoRAs that are added to it apply at full strength."),
                inputs.report_output(),
                inputs.calibration_output(),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        size_gb: float = 0.0,
        rules: Any = None,
        calibration: Any = None,
        cache: Any = None,
        stock_formats_only: bool = False,
        recalibrate: bool = False,
        compare_with: Any = None,
        **sampling: Any,
    ) -> io.NodeOutput:
        size, runner = inputs.size_or_zero(size_gb), DiffusionRunner(model, **sampling)
        request = AutoRequest(
            runner, size, rules or (), calibration, cache, stock_formats_only, recalibrate, compare_with
        )
        return with_report(*auto_quantize(request))
