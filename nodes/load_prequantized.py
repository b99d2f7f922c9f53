"""The Load Prequantized node, which loads a quantized diffusion model without dequantizing it."""

from comfy_api.latest import io

from .host.files.model_files import fingerprint, model_names
from .host.files.model_loading import load_model
from .ui import inputs
from .ui.panel import with_report


class LoadPrequantized(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreLoadPrequantized",
            display_name="Load Prequantized",
            search_aliases=["load quantized", "gguf loader", "nf4 loader", "unet loader", "bitsandbytes"],
            category=inputs.CATEGORY,
            description="Loads a quantized diffusion model, such as a GGUF, and keeps it quantized.",
            inputs=[
                io.Combo.Input(
                    "model_name",
                    model_names("diffusion_models"),
                    tooltip=inputs.MODEL_FILE_HELP,
                )
            ],
            outputs=[
                io.Model.Output(tooltip=inputs.QUANTIZED_OUTPUT_HELP),
                inputs.report_output(),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, model_name: str) -> io.NodeOutput:
        patcher, report = load_model(model_name)
        return with_report(patcher, report)

    @classmethod
    def fingerprint_inputs(cls, model_name: str | None = None, **others: object) -> str:
        return fingerprint("diffusion_models", model_name)
