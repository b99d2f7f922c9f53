"""Checks on a weight's values."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .cancel import check_cancel
from .errors import QuantError
from .layouts import decode
from .layouts.slabs import TILE, slabs
from .packed import Packed

_PIECE = 1 << 22


def check_finite(name: str, weight: object) -> None:
    if not isinstance(weight, Tensor) or weight.is_meta:
        raise QuantError(
            f"{name} has no weight yet. Load the model's weights first, or use prepare_for_prequantized_load."
        )
    for piece in weight.detach().reshape(-1).split(_PIECE):
        if not torch.stack(piece.float().aminmax()).isfinite().all():
            raise QuantError(
                f"The weight of {name} holds NaN or infinite values. The model or a LoRA on it is damaged: "
                "fetch it again, or add the layer to exclude_modules."
            )


def relative_error(original: Tensor, decoded: Tensor) -> float:
    """The norm of the difference, as a share of the original's norm."""
    return _error(zip(original.reshape(-1).split(_PIECE), decoded.reshape(-1).split(_PIECE), strict=True))


def packing_error(original: Tensor, packed: Packed) -> float:
    """The relative error of a packed weight, which is decoded a slab at a time."""
    pieces = slabs(packed, max(1, _PIECE // packed.shape[1] // TILE) * TILE)
    return _error(zip(original.split([piece.shape[0] for piece in pieces]), map(decode, pieces), strict=True))


def _error(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    signal = noise = 0.0
    for wanted, got in pairs:
        check_cancel()
        wanted = wanted.float()
        signal += wanted.square().sum().item()
        noise += (got - wanted).square_().sum().item()
    return (noise / signal) ** 0.5 if signal else 0.0
