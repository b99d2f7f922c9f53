"""How the work is divided, and what a launch is given.

A run is the consecutive values that one thread writes in one 16-byte store. Programs work on tiles of
[RUNS, values in a run], so that neighbouring threads touch neighbouring bytes and a run loads its scale once.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

RUNS = tl.constexpr(256)
"""The runs of one instance of a program: two for each thread of four warps."""


class Launch(NamedTuple):
    program: Any
    instances: int
    arguments: tuple[Any, ...]


def run_length(output: Tensor) -> int:
    return 16 // output.element_size()


def count(size: int, step: int) -> int:
    """The steps that cover `size`."""
    return -(-size // step)


def checked(tensor: Tensor, *shape: int) -> Tensor:
    """The tensor, dense. A program trusts its shapes, and a read out of bounds disables the GPU until a restart."""
    if tensor.shape != shape:
        raise ValueError(f"a packed tensor has the shape {tuple(tensor.shape)}, not {shape}")
    return tensor.contiguous()


def checked_bytes(tensor: Tensor, *shape: int) -> Tensor:
    return checked(tensor if tensor.dtype == torch.uint8 else tensor.view(torch.uint8), *shape)
