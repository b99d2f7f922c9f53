"""Each piece of a stacked weight by its own kernel."""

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
    STACKED, Kernel("each piece's own", functools.partial(_product, False), rounds_input=True, priority=NATIVE)
)
register_kernel(
    STACKED, Kernel("each piece's own, with float activations", functools.partial(_product, True), priority=NATIVE)
)
