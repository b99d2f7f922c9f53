"""The Save Quantized Text Encoder node, which saves each quantized text encoder as a safetensors file."""

from typing import Any

from comfy_api.latest import io

from .host.files.patcher_saving import save_text_encoders
from .ui import inputs, written

DEFAULT_PREFIX = "clip/quantized"


class SaveQuantizedTextEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreSaveQuantizedTextEncoder",
            display_name="Save Quantized Text Encoder",
            search_aliases=["save clip", "save t5", "export text encoder"],
            category=inputs.CATEGORY,
            description="Saves each quantized text encoder as one safetensors file in the output folder.",
            inputs=[
                io.Clip.Input("clip", tooltip="A quantized text encoder. Its LoRAs are saved in the file too."),
                inputs.prefix_input(DEFAULT_PREFIX),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, clip: Any, filename_prefix: str = DEFAULT_PREFIX) -> io.NodeOutput:
        return io.NodeOutput(ui=written.save(save_text_encoders, clip, filename_prefix).ui())

    @classmethod
    def fingerprint_inputs(cls, filename_prefix: str | None = DEFAULT_PREFIX, **others: Any) -> list[str]:
        return written.fingerprint(filename_prefix)
