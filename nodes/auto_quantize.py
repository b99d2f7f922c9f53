"""The Auto Quantize node, which chooses a size, calibrates and quantizes a diffusion model in one step."""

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
            description="Quantizes a diffusion model to the best quality that runs fast on this machine, and caches "
            "the result for the next start.",
            inputs=[
                io.Model.Input(
                    "model",
                    tooltip="A float or 8-bit model from ComfyUI's own loaders or from Load Prequantized. For a "
                    "GGUF, use Load Prequantized: other packs' GGUF loaders do not work here. LoRAs may come before or "
                    "after this node.",
                ),
                inputs.auto_size_input("0 chooses the best quality that runs fast on this machine."),
                io.Clip.Input(
                    "clip",
                    optional=True,
                    tooltip="The model's text encoder. Connect it to calibrate, which takes minutes the first time "
                    "and gives better quality at the same size.",
                ),
                io.Conditioning.Input(
                    "positive",
                    optional=True,
                    tooltip="Conditioning to calibrate on instead of the built-in prompts. Edit and image-to-video "
                    "models need it. If clip is not connected, a very different prompt here calibrates again.",
                ),
                inputs.calibration_negative_input(),
                io.Latent.Input(
                    "latent_image",
                    optional=True,
                    tooltip="An empty latent of the size that you generate. The node calibrates at this size, and "
                    "leaves VRAM free for it.",
                ),
                io.Sigmas.Input(
                    "sigmas",
                    optional=True,
                    tooltip="The noise schedule to calibrate on. If it is not connected, a Wan 2.2 model whose file "
                    "name says high or low noise gets the matching part of the schedule.",
                ),
                inputs.fixed_rules_input(),
                inputs.given_calibration_input(),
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
                    tooltip="The sampling steps for calibrating. 0 chooses them to suit the model.",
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
                    tooltip="The cfg for calibrating. 0 chooses it to suit the model, and uses 1 with a LoRA.",
                ),
                inputs.recalibrate_input(),
                io.Model.Input(
                    "compare_with",
                    optional=True,
                    tooltip="Another version of the model, such as a GGUF. The report says which of the two is closer "
                    "to the original.",
                ),
            ],
            outputs=[
                io.Model.Output(tooltip=inputs.QUANTIZED_OUTPUT_HELP),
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
            runner,
            size,
            inputs.with_node_titles(rules),
            calibration,
            cache,
            stock_formats_only,
            recalibrate,
            compare_with,
        )
        return with_report(*auto_quantize(request))
