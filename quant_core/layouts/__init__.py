"""Layouts: how packed bytes stand for a matrix. Importing a module registers its layouts."""

from . import bitsandbytes, float8, integer, microscaled, torchao
from .base import LAYOUTS, Layout, decode, decode_rows, register_layout

__all__ = [
    "LAYOUTS",
    "Layout",
    "bitsandbytes",
    "decode",
    "decode_rows",
    "float8",
    "integer",
    "microscaled",
    "register_layout",
    "torchao",
]
