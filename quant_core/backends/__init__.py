"""Backends: adapters for the libraries behind the methods. Importing a module registers its methods."""

from . import bitsandbytes, comfy_kitchen, compressed_tensors, fouroversix, ladder, low_rank, torchao  # noqa: F401
from .base import BackendConfig, QuantBackend
from .packed import GridMethod, Method, PackedBackend

__all__ = ["BackendConfig", "GridMethod", "Method", "PackedBackend", "QuantBackend"]
