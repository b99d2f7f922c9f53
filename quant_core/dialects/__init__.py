"""Dialects: under which keys and metadata a layout is stored. Importing a module registers its dialect."""

# They are asked in this order. ComfyUI's markers must claim their `weight_scale` before compressed-tensors does.
from . import bitsandbytes, comfyui, compressed_tensors, executorch, fouroversix, gguf_blocks, torchao
from .base import DIALECTS, Checkpoint, Dialect, Stored, dialect_for, register_dialect

# isort: split
from . import stacked

__all__ = [
    "DIALECTS",
    "Checkpoint",
    "Dialect",
    "Stored",
    "bitsandbytes",
    "comfyui",
    "compressed_tensors",
    "dialect_for",
    "executorch",
    "fouroversix",
    "gguf_blocks",
    "register_dialect",
    "stacked",
    "torchao",
]
