"""Checks weights for NaN and infinity, and measures the error that quantizing adds."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..errors import QuantError, some
from ..layouts import decode, decode_rows
from ..layouts.slabs import TILE, slabs
from ..solvers.hessians import Hessian
from ..solvers.principal import output_power
from ..support.cancel import check_cancel
from ..support.vocabulary import input_name
from ..tensor import is_packed, is_plain, to_float, unwrap

_PIECE = 1 << 22
_OUTPUTS_MEASURED = 128


def _extremes(tensor: Tensor) -> Tensor:
    """The least and the greatest value of each piece. Any NaN shows among them."""
    pieces = tensor.detach().reshape(-1).split(_PIECE)
    return torch.stack([torch.stack(piece.float().aminmax()) for piece in pieces]) if tensor.numel() else torch.empty(0)


def check_finite(name: str, weight: object) -> None:
    if not isinstance(weight, Tensor) or weight.is_meta:
        raise QuantError(
            f"{name} has no weight yet. Load the model's weights first, or use prepare_for_prequantized_load."
        )
    if not _extremes(weight).isfinite().all():
        excludes = input_name("exclude_modules")
        way = f"add the layer to {excludes}" if excludes else "keep the layer in float with a rule"
        raise QuantError(
            f"The weight of {name} holds NaN or infinite values. The model or a LoRA on it is damaged: "
            f"download it again, or {way}."
        )


def is_damaged(key: str, tensor: object) -> bool:
    """Whether a tensor that stays in float holds NaN. A buffer, such as a mask, may hold infinities on purpose."""
    if not isinstance(tensor, Tensor) or not is_plain(tensor) or tensor.is_meta or not tensor.is_floating_point():
        return False
    extremes = _extremes(tensor)
    return bool(extremes.isnan().any() or (key.endswith(("weight", "bias")) and extremes.isinf().any()))


def damage_warnings(keys: Sequence[str]) -> list[str]:
    if not keys:
        return []
    return [
        f"there are NaN or infinite values in {some(keys)}, so the model's output will be NaN too. The model or a "
        "LoRA on it is damaged: download it again."
    ]


def weight_error(original: Tensor, weight: Tensor) -> float:
    """The norm of what quantizing changed, as a share of the original's norm. It decodes a slab at a time."""
    if not is_packed(weight):
        return relative_error(original, to_float(weight, torch.float32))
    pieces = slabs(unwrap(weight), max(1, _PIECE // weight.shape[1] // TILE) * TILE)
    return _error(zip(original.split([piece.shape[0] for piece in pieces]), map(decode, pieces), strict=True))


def fitted_error(original: Tensor, weight: Tensor, inputs: Hessian) -> float:
    """The error of a sample of the layer's outputs on these inputs, as a share of their norm."""
    rows = torch.arange(0, len(original), max(1, len(original) // _OUTPUTS_MEASURED), device=original.device)
    wanted = original[rows].float()
    noise = output_power(decode_rows(unwrap(weight), rows, torch.float32) - wanted, inputs)
    return (noise / output_power(wanted, inputs)).nan_to_num(0, 0).sqrt().item()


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
