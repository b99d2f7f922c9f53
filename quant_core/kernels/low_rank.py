"""The kernel for a low-rank weight: one small matmul for each factor."""

from torch import Tensor
from torch.nn import functional

from ..layouts.low_rank import LOW_RANK
from ..packed import Packed
from .choice import NATIVE, Kernel, register_kernel


def _product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    """Multiply in float32, because the input's norm is concentrated in a few values that could overflow float16."""
    hidden = functional.linear(x.float(), weight.parts["down"].float())
    return functional.linear(hidden, weight.codes.float(), None if bias is None else bias.float()).to(x.dtype)


register_kernel(LOW_RANK, Kernel("two low-rank matrix multiplications", _product, priority=NATIVE, in_pieces=True))
