"""Checks on a weight's values."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..errors import QuantError
from ..layouts import decode
from ..layouts.slabs import TILE, slabs
from ..support.cancel import check_cancel
from ..tensor import is_packed, to_float, unwrap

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


def weight_error(original: Tensor, weight: Tensor) -> float:
    """The norm of what quantizing changed, as a share of the original's norm. It decodes a slab at a time."""
    if not is_packed(weight):
        return relative_error(original, to_float(weight, torch.float32))
    pieces = slabs(unwrap(weight), max(1, _PIECE // weight.shape[1] // TILE) * TILE)
    return _error(zip(original.split([piece.shape[0] for piece in pieces]), map(decode, pieces), strict=True))


def relative_error(wanted: Tensor, got: Tensor) -> float:
    return _error(zip(wanted.reshape(-1).split(_PIECE), got.reshape(-1).split(_PIECE), strict=True))


def _error(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    signal = noise = 0.0
    for wanted, got in pairs:
        check_cancel()
        wanted = wanted.float()
        signal += wanted.square().sum().item()
        noise += (got - wanted).square_().sum().item()
    return (noise / signal) ** 0.5 if signal else 0.0
