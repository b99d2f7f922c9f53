"""The low-rank layout, which stores a weight as two float16 factors: `W = up @ down`.

The codes are `up` [O, rank]. The part `down` [rank, I] has orthonormal rows, one for each principal component of the
layer's inputs that is kept.
"""

import torch
from torch import Tensor

from ..errors import Damaged
from ..packed import Packed
from .base import Layout, register_layout
from .scales import ScaleSpec

FACTOR_DTYPE = torch.float16


def _decode(weight: Packed) -> Tensor:
    return weight.codes.float() @ weight.parts["down"].float()


def _check(weight: Packed) -> None:
    up = weight.codes
    if up.dtype != FACTOR_DTYPE or up.ndim != 2 or len(up) != weight.shape[0] or not up.numel():
        raise ValueError(f"its first factor is {up.dtype} of {tuple(up.shape)}, not float16 of {weight.shape[0]} rows")
    if not up.is_meta and not up.isfinite().all():
        raise Damaged("one of its low-rank factors is not finite (it holds NaN or infinity)")


LOW_RANK = register_layout(
    Layout(
        "low_rank",
        _decode,
        by_row=True,
        shared_parts=("down",),
        check=_check,
        label=lambda weight: f"two factors of rank {weight.codes.shape[1]}",
        scales=lambda weight: {"down": ScaleSpec((weight.codes.shape[-1], weight.shape[1]), "float")},
    )
)
