"""What the Triton decoders share: how the work is divided among threads, and the checks of their arguments.

A run is the consecutive values that one thread writes in one 16-byte store. Programs work on tiles of [RUNS, values in
a run], so that neighbouring threads touch neighbouring bytes and a run loads its scale once.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

RUNS = tl.constexpr(256)
"""The number of runs in one instance of a program: two for each thread of four warps."""


class Launch(NamedTuple):
    """A Triton program with its grid size and its arguments."""

    program: Any
    instances: int
    arguments: tuple[Any, ...]


def run_length(output: Tensor) -> int:
    return 16 // output.element_size()


def count(size: int, step: int) -> int:
    """Return `size` divided by `step`, rounded up."""
    return -(-size // step)


def checked(tensor: Tensor, *shape: int) -> Tensor:
    """Check a tensor's shape and make it contiguous. A read out of bounds would disable the GPU until a restart."""
    if tensor.shape != shape:
        raise ValueError(f"a packed tensor has the shape {tuple(tensor.shape)}, not {shape}")
    return tensor.contiguous()


def checked_bytes(tensor: Tensor, *shape: int) -> Tensor:
    return checked(tensor if tensor.dtype == torch.uint8 else tensor.view(torch.uint8), *shape)
