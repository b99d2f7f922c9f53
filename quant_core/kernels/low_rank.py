"""A weight of two thin factors, as two thin products."""

from torch import Tensor
from torch.nn import functional

from ..layouts.low_rank import LOW_RANK
from ..packed import Packed
from .choice import NATIVE, Kernel, register_kernel


def _product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    """In float32, because the input's whole norm gathers in a few values, which could overflow float16."""
    hidden = functional.linear(x.float(), weight.parts["down"].float())
    return functional.linear(hidden, weight.codes.float(), None if bias is None else bias.float()).to(x.dtype)


register_kernel(LOW_RANK, Kernel("two thin products", _product, priority=NATIVE, in_pieces=True))
