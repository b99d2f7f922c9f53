"""Layouts define how a quantized matrix is stored as bytes. Importing a module here registers its layouts.

Shapes in this package are written with O for a layer's outputs (rows) and I for its inputs (columns).
"""

from . import (  # noqa: F401
    affine,
    bank,
    bitsandbytes,
    float8,
    gguf,
    integer,
    low_rank,
    merged,
    microscaled,
    narrow_int8,
    stacked,
    torchao,
)
from .base import (
    LAYOUTS,
    OLDEST_HOST,
    PRE_SCALE,
    ROTATION,
    Axis,
    ComfyFormat,
    Layout,
    comfy_format_of,
    decode,
    decode_rows,
    label,
    register_layout,
    rotation_of,
    split_pre_scale,
    with_checked_scales,
)
from .scales import ScaleSpec

__all__ = [
    "LAYOUTS",
    "OLDEST_HOST",
    "PRE_SCALE",
    "ROTATION",
    "Axis",
    "ComfyFormat",
    "Layout",
    "ScaleSpec",
    "comfy_format_of",
    "decode",
    "decode_rows",
    "label",
    "register_layout",
    "rotation_of",
    "split_pre_scale",
    "with_checked_scales",
]
