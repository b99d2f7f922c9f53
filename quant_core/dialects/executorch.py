"""The dialect of ExecuTorch and torchao's 8da4w layer: one code per byte, `scales`, and optionally `zeros`."""

import torch

from ..layouts.affine import AFFINE, pack_bits
from ..layouts.codes import pack_nibbles, unpack_int4
from ..layouts.integer import GROUPED_INT4
from ..packed import Packed
from .base import UNSTATED_DTYPE, Checkpoint, Dialect, Stored, register_dialect

_LARGEST_GROUP = 256


def _find(checkpoint: Checkpoint) -> list[str]:
    weights = {prefix: checkpoint.tensors.get(prefix + "weight") for prefix in checkpoint.layers_with("scales")}
    return [prefix for prefix, weight in weights.items() if weight is not None and weight.dtype == torch.int8]


def _read(checkpoint: Checkpoint, prefix: str) -> Packed:
    values, scales = checkpoint.take(prefix + "weight"), checkpoint.take(prefix + "scales")
    values = values.reshape(-1, values.shape[-1])
    rows, columns = values.shape
    if not scales.is_floating_point() or (scales.ndim > 1 and len(scales) not in (1, rows)):
        raise ValueError(f"its scales of {scales.dtype} and shape {tuple(scales.shape)} do not fit {rows} rows")
    parts = {"scale": scales.float().reshape(rows, -1)}
    group, remainder = divmod(columns, parts["scale"].shape[1])
    if remainder:
        raise ValueError(f"its scales of shape {tuple(scales.shape)} do not divide {columns} inputs")
    if prefix + "zeros" in checkpoint.tensors:
        zeros = checkpoint.take(prefix + "zeros", scales.numel()).reshape(rows, -1)
        if not zeros.is_meta and zeros.any():
            parts["zero"] = zeros.to(torch.int8)
            if not torch.equal(parts["zero"].float(), zeros.float()):
                raise ValueError("its zero points are not 8-bit integers")
    # Only the range of the codes tells 4 bits from 8. For meta tensors, grouped scales are taken to mean 4 bits.
    four_bits = group < columns if values.is_meta else bool(values.min() >= -8 and values.max() <= 7)
    if four_bits and "zero" not in parts and group <= _LARGEST_GROUP and columns % 2 == 0:
        return Packed(GROUPED_INT4, (rows, columns), UNSTATED_DTYPE, pack_nibbles(values.contiguous(), False), parts)
    bits = 4 if four_bits and "zero" not in parts else 8
    settings = {"bits": bits, "block": [1, group]}
    return Packed(AFFINE, (rows, columns), UNSTATED_DTYPE, pack_bits(values, bits), parts, settings)


def _write(weight: Packed) -> Stored:
    scales = weight.parts["scale"]
    return Stored({"weight": unpack_int4(weight.codes), "scales": scales, "zeros": torch.zeros_like(scales)})


register_dialect(Dialect("executorch", (GROUPED_INT4,), _find, _read, _write, priority=40))
