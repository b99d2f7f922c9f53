"""Dialects define the keys and metadata under which a file stores a layout. Importing a module registers its own."""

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
