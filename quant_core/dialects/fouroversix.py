"""The fouroversix library's dialect, for MXFP4. Its NVFP4 is saved in ComfyUI's dialect instead."""

import torch

from ..layouts.codes import round_up, swizzle, unswizzle
from ..layouts.microscaled import MXFP4
from ..packed import Packed
from .base import UNSTATED_DTYPE, Checkpoint, Dialect, Stored, register_dialect

_VALUES, _SCALES, _AMAX, _SIZES = (
    f"quantized_weight_{name}" for name in ("values", "scale_factors", "amax", "metadata")
)


def _read(checkpoint: Checkpoint, prefix: str) -> Packed:
    rows, columns, padded_rows, padded_columns, packed, swizzled = checkpoint.take(prefix + _SIZES, 6).tolist()
    scales = checkpoint.take_bytes(prefix + _SCALES)
    if scales.numel() * 32 != padded_rows * padded_columns or not (packed and swizzled):
        raise ValueError("of this library's layouts, this release reads only packed and swizzled MXFP4")
    checkpoint.take(prefix + _AMAX)  # MXFP4 has no global scale.
    blocks = round_up(columns, 32) // 32
    codes = checkpoint.take_bytes(prefix + _VALUES, (padded_rows, padded_columns // 2))[:rows, : blocks * 16]
    return Packed(MXFP4, (rows, columns), UNSTATED_DTYPE, codes, {"block_scale": unswizzle(scales, rows, blocks)})


def _write(weight: Packed) -> Stored:
    rows, columns = weight.shape
    padded_rows, padded_columns = round_up(rows, 128), round_up(columns, 4 * 32)
    padding = (0, padded_columns // 2 - weight.codes.shape[1], 0, padded_rows - rows)
    return Stored(
        {
            _VALUES: torch.nn.functional.pad(weight.codes, padding),
            _SCALES: swizzle(weight.parts["block_scale"]).flatten().view(torch.float8_e8m0fnu),
            _AMAX: torch.zeros(1, dtype=torch.bfloat16),
            _SIZES: torch.tensor([rows, columns, padded_rows, padded_columns, 1, 1]),
        }
    )


register_dialect(Dialect("fouroversix", (MXFP4,), lambda checkpoint: checkpoint.layers_with(_VALUES), _read, _write))
