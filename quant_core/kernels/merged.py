"""The kernel for a weight with a merged LoRA. The base runs on its own kernel, and the LoRA as two small matmuls."""

import functools

from torch import Tensor
from torch.nn import functional

from ..layouts.merged import MERGED, base_of, factors_of
from ..packed import Packed
from .choice import NATIVE, Kernel, multiply, register_kernel


def _product(weight_only: bool, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    up, down = (factor.to(x.dtype) for factor in factors_of(weight))
    return multiply(x, base_of(weight), bias, weight_only).add_(functional.linear(functional.linear(x, down), up))


register_kernel(
    MERGED,
    Kernel(
        "kernel of the base weight plus LoRA", functools.partial(_product, False), rounds_input=True, priority=NATIVE
    ),
)
register_kernel(
    MERGED,
    Kernel(
        "kernel of the base weight plus LoRA, with float activations",
        functools.partial(_product, True),
        priority=NATIVE,
    ),
)
