"""The dialect for GGUF blocks: the bytes under `weight_blocks`, and their type and shape as JSON in `weight_gguf`.

The GGUF reader presents a file's tensors in this form, and a model from a GGUF file is saved to safetensors in it.
"""

from dataclasses import replace

from torch import Tensor

from ..errors import Unreadable
from ..layouts.gguf import GGUF, TYPES
from ..packed import Packed
from ..support.limits import check_shape
from .base import UNSTATED_DTYPE, Checkpoint, Dialect, Stored, json_tensor, register_dialect


def block_tensors(data: Tensor, kind: str, shape: tuple[int, int]) -> dict[str, Tensor]:
    return {"weight_blocks": data, "weight_gguf": json_tensor({"type": kind, "shape": shape})}


def from_blocks(data: Tensor, kind: str, shape: tuple[int, int]) -> Packed:
    if kind not in TYPES:
        raise Unreadable(
            f"it has GGUF's type {kind}, which Quant Core does not read",
            "Download the model in a type such as Q8_0 or Q4_K",
        )
    (rows, columns), block = shape, TYPES[kind]
    check_shape("it", shape)
    if data.numel() * block.values != rows * columns * block.size or rows * columns % block.values:
        raise ValueError(f"{data.numel()} bytes of {kind} do not make a matrix of {shape}")
    codes = data.reshape(1 if columns % block.values else rows, -1)
    # The scales lie inside the blocks, but a QuantizedTensor must have one of its own.
    return Packed(GGUF, shape, UNSTATED_DTYPE, codes, {"scale": data.new_ones(()).float()}, {"type": kind})


def _read(checkpoint: Checkpoint, prefix: str) -> Packed:
    marker = checkpoint.take_json(prefix + "weight_gguf")
    rows, columns = map(int, marker["shape"])
    weight = from_blocks(checkpoint.take_bytes(prefix + "weight_blocks"), marker["type"], (rows, columns))
    if any(prefix + name in checkpoint.tensors for name in ("weight_scale", "scale_weight", "comfy_quant")):
        raise Unreadable(
            f"it is GGUF {marker['type']} that was made from a quantized model. That model's scales are still in the "
            "file, and nothing says whether they were already applied",
            "Load the file that it was made from, or a GGUF file made from the original model",
        )
    if marker["type"] != "NVFP4" or prefix + "scale" not in checkpoint.tensors:
        return weight
    checkpoint.tensors.pop(prefix + "input_scale", None)
    return replace(weight, parts={"scale": checkpoint.take_scale(prefix + "scale")})


def _write(weight: Packed) -> Stored:
    scale = weight.parts if weight.settings["type"] == "NVFP4" else {}
    return Stored({**block_tensors(weight.codes, weight.settings["type"], weight.shape), **scale})


register_dialect(
    Dialect("gguf", (GGUF,), lambda checkpoint: checkpoint.layers_with("weight_gguf"), _read, _write, priority=5)
)
