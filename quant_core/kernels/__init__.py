"""Kernels: how `x @ W.T` is computed on a device. A layout's kernels are tried in the order they were registered."""

from . import bitsandbytes, comfy_kitchen, grouped_integer, integer, stacked, torchao, triton_decoders
from .choice import Kernel, describe_kernel, multiply, register_kernel, rounds_input
from .product import linear

__all__ = [
    "Kernel",
    "bitsandbytes",
    "comfy_kitchen",
    "describe_kernel",
    "grouped_integer",
    "integer",
    "linear",
    "multiply",
    "register_kernel",
    "rounds_input",
    "stacked",
    "torchao",
    "triton_decoders",
]
