"""Backends: adapters for the libraries behind the methods. Importing a module registers its methods."""

from . import comfy_kitchen, ladder
from .base import BackendConfig, QuantBackend
from .packed import Method, PackedBackend

# isort: split
# The order of registration is the order of the nodes' list, which starts with the methods that ComfyUI can open.
from . import fouroversix

# isort: split
from . import bitsandbytes, torchao

# isort: split
from . import compressed_tensors

__all__ = [
    "BackendConfig",
    "Method",
    "PackedBackend",
    "QuantBackend",
    "bitsandbytes",
    "comfy_kitchen",
    "compressed_tensors",
    "fouroversix",
    "ladder",
    "torchao",
]
