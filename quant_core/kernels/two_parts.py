"""Float activations on the int8 product. With few tokens, decoding the weight would be nearly all of the cost."""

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
    """Each token goes through `product` as two: the part that int8 holds exactly, and the remainder.

    That leaves an error of about one part in 10,000, far less than half precision has.
    """
    if len(x) > FEW_TOKENS:
        return decoded_product(x, weight, bias)
    rotated = rotate(x.float(), rotation_of(weight))
    step = (rotated.abs().amax(1, keepdim=True) / 127).clamp_(min=1e-30)
    exact = (rotated / step).round_().mul_(step)
    halves = rotate(torch.cat((exact, rotated - exact)), rotation_of(weight))
    output = product(halves, weight, None).unflatten(0, (2, -1)).sum(0)
    return output if bias is None else output.add_(bias)
