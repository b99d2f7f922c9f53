"""Backends adapt the libraries behind the quantization methods. Importing a module here registers its methods."""

from . import bitsandbytes, comfy_kitchen, compressed_tensors, fouroversix, ladder, low_rank, torchao  # noqa: F401
from .base import BackendConfig, QuantBackend
from .packed import GridMethod, Method, PackedBackend

__all__ = ["BackendConfig", "GridMethod", "Method", "PackedBackend", "QuantBackend"]
