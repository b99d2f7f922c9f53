"""The Dequantize Once node, which turns a quantized model back into a float one."""

from typing import Any

import torch
from comfy_api.latest import io

from quant_core.errors import QuantError

from .host.jobs.dequantize import dequantize
from .host.progress import announce
from .ui import inputs

DTYPES = {"auto": None, "bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class DequantizeOnce(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreDequantizeOnce",
            display_name="Dequantize Once",
            search_aliases=["dequantise", "unquantize", "to float", "to bf16"],
            category=inputs.CATEGORY,
            description="Turns a quantized model back into a float one of full size. The rounding error stays.",
            inputs=[
                io.Model.Input("model", tooltip="A quantized model. Its LoRAs are passed on to the result."),
                io.Combo.Input(
                    "dtype",
                    list(DTYPES),
                    default="auto",
                    tooltip="The float type of the result. auto is the one that the model computes in.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="A float model, for nodes that need one, or to quantize again.")],
        )

    @classmethod
    def execute(cls, model: Any, dtype: str = "auto") -> io.NodeOutput:
        if dtype not in DTYPES:
            raise QuantError(f"Unknown dtype {dtype!r}. Choose one of: {', '.join(DTYPES)}.")
        announce("Dequantizing the layers")
        return io.NodeOutput(dequantize(model, DTYPES[dtype]))
