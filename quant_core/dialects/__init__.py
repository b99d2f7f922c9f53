"""Dialects: under which keys and metadata a layout is stored. Importing a module registers its dialect."""

from . import bitsandbytes, comfyui, executorch, fouroversix, torchao
from .base import DIALECTS, Checkpoint, Dialect, Stored, dialect_for, register_dialect

__all__ = [
    "DIALECTS",
    "Checkpoint",
    "Dialect",
    "Stored",
    "bitsandbytes",
    "comfyui",
    "dialect_for",
    "executorch",
    "fouroversix",
    "register_dialect",
    "torchao",
]
