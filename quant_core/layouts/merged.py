"""The layout of a quantized weight with a LoRA merged into it: `W = base + up @ down`.

Requantizing the sum would lose most of a LoRA's effect at 4 bits, so the base keeps its codes and the low-rank change
is stored beside them. The settings hold the base's `layout` and `settings`. The parts are those of the base plus
`merged`, which holds `up.T` and `down` side by side, because a weight can have only a few parts.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..packed import Packed
from .base import LAYOUTS, Layout, decode, label, register_layout
from .scales import ScaleSpec
from .slabs import slabs

_FACTORS = "merged"
_FIRST_RANK, _MAX_RANK = 48, 512
_MIN_TOLERANCE = 1e-5
"""The smallest tolerance, relative to the change's norm. The factorization's float32 rounding error stays below it."""


def base_of(weight: Packed) -> Packed:
    """Return the weight without its merged LoRA. The result shares the weight's tensors."""
    if weight.layout != MERGED:
        return weight
    parts = {name: part for name, part in weight.parts.items() if name != _FACTORS}
    return replace(weight, layout=weight.settings["layout"], parts=parts, settings=weight.settings["settings"])


def factors_of(weight: Packed) -> tuple[Tensor, Tensor]:
    """Return the merged LoRA's factors `up` and `down`."""
    up, down = weight.parts[_FACTORS].split(list(weight.shape), dim=1)
    return up.T, down


def _factorized(change: Tensor, tolerance: float) -> tuple[Tensor, Tensor] | None:
    """Find the factors of lowest rank whose product is within `tolerance` of the change, by randomized SVD.

    Returns None if their rank would exceed `_MAX_RANK`, or they would hold more values than the change itself.
    """
    rows, columns = change.shape
    max_rank, generator = min(_MAX_RANK, rows * columns // (rows + columns)), torch.Generator().manual_seed(0)
    rank = min(_FIRST_RANK, max_rank)
    while True:
        probes = torch.randn(columns, rank, generator=generator, dtype=torch.float32, device="cpu").to(change.device)
        basis = _orthonormal(change @ _orthonormal(change.T @ _orthonormal(change @ probes)))
        projected = basis.T @ change
        residual = torch.addmm(change, basis, projected, alpha=-1).norm().item()
        if residual <= tolerance:
            break
        if rank == max_rank:
            return None
        rank = min(4 * rank, max_rank)
    left, singular, right = torch.linalg.svd(projected.cpu(), full_matrices=False)
    # errors[r] is the error that is left when the SVD is truncated to rank r.
    errors = (singular.square().flip(0).cumsum(0).flip(0) + residual**2).sqrt()
    rank = int((errors > tolerance).sum())
    roots = singular[:rank].sqrt()
    return basis @ (left[:, :rank] * roots).to(basis.device), (roots[:, None] * right[:rank]).to(basis.device)


def _orthonormal(columns: Tensor) -> Tensor:
    """Orthonormalize the columns. This runs on the CPU, because not every device has a QR decomposition."""
    return torch.linalg.qr(columns.cpu()).Q.to(columns.device)


def merge(weight: Packed, change: Tensor, alpha: float = 1) -> Packed | None:
    """Return `weight + alpha * change` with the same codes, or None if the change is not of low rank.

    Only the change's rounding noise is dropped, so subtracting a merged change again gives back the plain base.
    """
    precision = max(torch.finfo(change.dtype).eps, torch.finfo(weight.dtype).eps, _MIN_TOLERANCE)
    with torch.autocast(change.device.type, enabled=False):
        total = change.float() * alpha
        magnitude = total.norm()
        if weight.layout == MERGED:
            earlier = _change(weight)
            total, magnitude = total.add_(earlier), magnitude + earlier.norm()
        factors = _factorized(total, precision * magnitude.item()) if magnitude.isfinite() else None
    if factors is None:
        return None
    base, (up, down) = base_of(weight), factors
    return joined(base, up.to(weight.dtype), down.to(weight.dtype)) if len(down) else base


def joined(base: Packed, up: Tensor, down: Tensor) -> Packed:
    """Attach the LoRA factors to a base weight."""
    settings = {"layout": base.layout, "settings": dict(base.settings)}
    return replace(
        base, layout=MERGED, parts={**base.parts, _FACTORS: torch.cat([up.T, down], dim=1)}, settings=settings
    )


def _split(weight: Packed, rows: int) -> list[Packed]:
    bases, (up, down) = slabs(base_of(weight), rows), factors_of(weight)
    pieces = up.split([base.shape[0] for base in bases])
    return [joined(base, piece, down) for base, piece in zip(bases, pieces, strict=True)]


def _change(weight: Packed) -> Tensor:
    up, down = factors_of(weight)
    return up.float() @ down.float()


def _scales(weight: Packed) -> dict[str, ScaleSpec]:
    base, rank = base_of(weight), len(weight.parts[_FACTORS])
    return {**LAYOUTS[base.layout].scales(base), _FACTORS: ScaleSpec((rank, sum(weight.shape)), "float")}


MERGED: str = register_layout(
    Layout(
        "merged",
        lambda weight: decode(base_of(weight)) + _change(weight),
        byte_scales=lambda weight: LAYOUTS[weight.settings["layout"]].byte_scales(base_of(weight)),
        label=lambda weight: f"{label(base_of(weight))} with a merged LoRA",
        split=_split,
        scales=_scales,
    )
)
