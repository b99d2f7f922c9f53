"""GGUF's blocks as tensors: the bytes under `weight_blocks`, and their type and shape as JSON under `weight_gguf`.

GGUF files are presented to the readers this way, and a model from one is saved this way.
"""

from torch import Tensor

from ..layouts.gguf import GGUF, TYPES
from ..packed import Packed
from ..support.limits import check_shape
from .base import UNSTATED_DTYPE, Checkpoint, Dialect, Stored, json_tensor, register_dialect


def block_tensors(data: Tensor, kind: str, shape: tuple[int, int]) -> dict[str, Tensor]:
    return {"weight_blocks": data, "weight_gguf": json_tensor({"type": kind, "shape": shape})}


def from_blocks(data: Tensor, kind: str, shape: tuple[int, int]) -> Packed:
    if kind not in TYPES:
        raise ValueError(f"its type {kind} is not one that this release reads, which are {', '.join(TYPES)}")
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
    return from_blocks(checkpoint.take_bytes(prefix + "weight_blocks"), marker["type"], (rows, columns))


def _write(weight: Packed) -> Stored:
    return Stored(block_tensors(weight.codes, weight.settings["type"], weight.shape))


register_dialect(
    Dialect("gguf", (GGUF,), lambda checkpoint: checkpoint.layers_with("weight_gguf"), _read, _write, priority=60)
)
