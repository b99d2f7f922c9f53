"""Kernels: how `x @ W.T` is computed on a device. Importing a module registers its kernels."""

from . import bitsandbytes, comfy_kitchen, dispatch, grouped_integer, integer, merged, stacked, torchao, triton_decoders  # noqa: F401
from .choice import Kernel, describe_kernel, multiply, register_kernel, rounds_input
from .product import linear

__all__ = ["Kernel", "describe_kernel", "linear", "multiply", "register_kernel", "rounds_input"]
