"""Dialects: under which keys and metadata a layout is stored. Importing a module registers its dialect."""

from . import (  # noqa: F401
    bitsandbytes,
    comfyui,
    compressed_tensors,
    executorch,
    fouroversix,
    gguf_blocks,
    modelopt,
    own,
    stacked,
    torchao,
)
from .base import DIALECTS, Checkpoint, Dialect, Stored, dialect_for, register_dialect

__all__ = ["DIALECTS", "Checkpoint", "Dialect", "Stored", "dialect_for", "register_dialect"]
