"""The Save Quantized Model node, which saves a quantized diffusion model as a safetensors file."""

from typing import Any

from comfy_api.latest import io

from .host.files.patcher_saving import save_model
from .ui import inputs, written

DEFAULT_PREFIX = "diffusion_models/quantized"


class SaveQuantized(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreSaveQuantized",
            display_name="Save Quantized Model",
            search_aliases=["export quantized", "convert model", "save int8", "save fp8"],
            category=inputs.CATEGORY,
            description="Saves a quantized model as one safetensors file in the output folder.",
            inputs=[
                io.Model.Input("model", tooltip="A quantized model. Its LoRAs are saved in the file too."),
                inputs.prefix_input(DEFAULT_PREFIX),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, model: Any, filename_prefix: str = DEFAULT_PREFIX) -> io.NodeOutput:
        return io.NodeOutput(ui=written.save(save_model, model, filename_prefix).ui())

    @classmethod
    def fingerprint_inputs(cls, filename_prefix: str | None = DEFAULT_PREFIX, **others: Any) -> list[str]:
        return written.fingerprint(filename_prefix)
