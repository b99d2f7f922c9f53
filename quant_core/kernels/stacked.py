"""The kernel for a stacked weight, which multiplies each piece with the kernel of that piece's layout."""

import functools

import torch
from torch import Tensor

from ..layouts.stacked import STACKED, pieces_of, select
from ..packed import Packed
from .choice import NATIVE, Kernel, multiply, register_kernel


def _product(weight_only: bool, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    outputs = torch.cat([multiply(x, piece, None, weight_only) for piece in pieces_of(weight)], dim=1)
    output = select(outputs, weight.settings["runs"], 1)
    return output if bias is None else output.add_(bias)


register_kernel(
    STACKED,
    Kernel("one kernel for each joined layer", functools.partial(_product, False), rounds_input=True, priority=NATIVE),
)
register_kernel(
    STACKED,
    Kernel(
        "one kernel for each joined layer, with float activations", functools.partial(_product, True), priority=NATIVE
    ),
)
