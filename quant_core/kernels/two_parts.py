"""An int8 matmul with the accuracy of float activations, for so few tokens that dequantizing would dominate."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..layouts import rotation_of
from ..layouts.rotation import rotate
from ..packed import Packed
from .decoded import decoded_product

FEW_TOKENS = 64
SUFFIX = f" in two parts, or decoding above {FEW_TOKENS} tokens"


def in_two_parts(
    product: Callable[[Tensor, Packed, None], Tensor], x: Tensor, weight: Packed, bias: Tensor | None
) -> Tensor:
    """Pass each token through `product` twice: as the part that int8 holds exactly, and as the remainder.

    That leaves an error of about one part in 10,000, which is less than that of half precision.
    """
    if len(x) > FEW_TOKENS:
        return decoded_product(x, weight, bias)
    rotated = rotate(x.float(), rotation_of(weight))
    step = (rotated.abs().amax(1, keepdim=True) / 127).clamp_(min=1e-30)
    exact = (rotated / step).round_().mul_(step)
    halves = rotate(torch.cat((exact, rotated - exact)), rotation_of(weight))
    output = product(halves, weight, None).unflatten(0, (2, -1)).sum(0)
    return output if bias is None else output.add_(bias)
