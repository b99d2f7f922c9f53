"""The state dict of torchao's 8da4w layer, which ExecuTorch reads: one int4 value to a byte, `scales` and `zeros`."""

import torch

from ..layouts.codes import pack_nibbles, unpack_int4
from ..layouts.integer import GROUPED_INT4
from ..packed import Packed, shape_of
from .base import UNSTATED_DTYPE, Checkpoint, Dialect, Stored, register_dialect


def _find(checkpoint: Checkpoint) -> list[str]:
    weights = {prefix: checkpoint.tensors.get(prefix + "weight") for prefix in checkpoint.layers_with("scales")}
    return [prefix for prefix, weight in weights.items() if weight is not None and weight.dtype == torch.int8]


def _read(checkpoint: Checkpoint, prefix: str) -> Packed:
    values = checkpoint.take(prefix + "weight")
    rows, columns = shape_of(values)
    scales = checkpoint.take(prefix + "scales").float().reshape(rows, -1)
    if prefix + "zeros" in checkpoint.tensors and checkpoint.take(prefix + "zeros").any():
        raise ValueError("its zero points are not all zero")
    if values.min() < -8 or values.max() > 7 or columns % (2 * scales.shape[1]):
        raise ValueError("it does not hold groups of 4-bit values")
    codes = pack_nibbles(values, high_first=False)
    return Packed(GROUPED_INT4, (rows, columns), UNSTATED_DTYPE, codes, {"scale": scales})


def _write(weight: Packed) -> Stored:
    scales = weight.parts["scale"]
    return Stored({"weight": unpack_int4(weight.codes), "scales": scales, "zeros": torch.zeros_like(scales)})


register_dialect(Dialect("executorch", (GROUPED_INT4,), _find, _read, _write))
