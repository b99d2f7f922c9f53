"""Layouts: how packed bytes stand for a matrix. Importing a module registers its layouts."""

from . import affine, bank, bitsandbytes, float8, gguf, integer, merged, microscaled, narrow_int8, stacked, torchao  # noqa: F401
from .base import (
    LAYOUTS,
    OLDEST_HOST,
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
    with_checked_scales,
)
from .scales import Scale

__all__ = [
    "LAYOUTS",
    "OLDEST_HOST",
    "ROTATION",
    "Axis",
    "ComfyFormat",
    "Layout",
    "Scale",
    "comfy_format_of",
    "decode",
    "decode_rows",
    "label",
    "register_layout",
    "rotation_of",
    "with_checked_scales",
]
