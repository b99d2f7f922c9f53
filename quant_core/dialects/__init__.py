"""Dialects: under which keys and metadata a layout is stored. Importing a module registers its dialect."""

from . import bitsandbytes, comfyui, compressed_tensors, executorch, fouroversix, gguf_blocks, own, stacked, torchao  # noqa: F401
from .base import DIALECTS, Checkpoint, Dialect, Stored, dialect_for, register_dialect

__all__ = ["DIALECTS", "Checkpoint", "Dialect", "Stored", "dialect_for", "register_dialect"]
