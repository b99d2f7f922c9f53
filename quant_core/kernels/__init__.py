"""Kernels compute `x @ W.T` for a quantized weight on a device. Importing a module here registers its kernels."""

from . import (  # noqa: F401
    bitsandbytes,
    comfy_kitchen,
    dispatch,
    grouped_integer,
    integer,
    integer_on_gpu,
    low_rank,
    merged,
    stacked,
    torchao,
    triton_decoders,
)
from .choice import Kernel, describe_kernel, multiply, register_kernel, rounds_input
from .product import linear

__all__ = ["Kernel", "describe_kernel", "linear", "multiply", "register_kernel", "rounds_input"]
