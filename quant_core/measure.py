"""Checks on a weight's values."""

import torch
from torch import Tensor

from .cancel import check_cancel
from .errors import QuantError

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
    signal = noise = 0.0
    for wanted, got in zip(original.reshape(-1).split(_PIECE), decoded.reshape(-1).split(_PIECE), strict=True):
        check_cancel()
        wanted = wanted.float()
        signal += wanted.square().sum().item()
        noise += (got - wanted).square_().sum().item()
    return (noise / signal) ** 0.5 if signal else 0.0
