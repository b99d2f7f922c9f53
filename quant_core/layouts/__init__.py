"""Layouts: how packed bytes stand for a matrix. Importing a module registers its layouts."""

from . import affine, bitsandbytes, float8, gguf, integer, microscaled, narrow_int8, stacked, torchao
from .base import LAYOUTS, Layout, decode, decode_rows, label, register_layout

__all__ = [
    "LAYOUTS",
    "Layout",
    "affine",
    "bitsandbytes",
    "decode",
    "decode_rows",
    "float8",
    "gguf",
    "integer",
    "label",
    "microscaled",
    "narrow_int8",
    "register_layout",
    "stacked",
    "torchao",
]
