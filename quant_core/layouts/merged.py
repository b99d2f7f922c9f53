"""A packed weight with a LoRA merged into it: `W = base + up @ down`.

Rounding the sum to the base's grid would lose most of a LoRA's effect at 4 bits, so the base keeps its codes and the
change is held beside them. The settings hold the base's `layout` and `settings`; the parts are the base's and one
more, `merged`, which is `up.T` and `down` side by side. They share a part because a weight may have only a few.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..packed import Packed
from .base import LAYOUTS, Layout, decode, label, register_layout
from .scales import ScaleSpec
from .slabs import slabs

_FACTORS = "merged"
_FIRST_RANK, _MOST_RANK = 48, 512
_LEAST_TOLERANCE = 1e-5
"""As a share of the change's norm. The factorization's own rounding in float32 stays below it."""


def base_of(weight: Packed) -> Packed:
    """The weight without what was merged into it, over the same bytes."""
    if weight.layout != MERGED:
        return weight
    parts = {name: part for name, part in weight.parts.items() if name != _FACTORS}
    return replace(weight, layout=weight.settings["layout"], parts=parts, settings=weight.settings["settings"])


def factors_of(weight: Packed) -> tuple[Tensor, Tensor]:
    """`up` and `down`."""
    up, down = weight.parts[_FACTORS].split(list(weight.shape), dim=1)
    return up.T, down


def _factorized(change: Tensor, tolerance: float) -> tuple[Tensor, Tensor] | None:
    """The thinnest factors whose product is within `tolerance` of the change, by a randomized SVD.

    None if their rank would be past `_MOST_RANK`, or they would hold more values than the change itself.
    """
    rows, columns = change.shape
    most, generator = min(_MOST_RANK, rows * columns // (rows + columns)), torch.Generator().manual_seed(0)
    rank = min(_FIRST_RANK, most)
    while True:
        probes = torch.randn(columns, rank, generator=generator, dtype=torch.float32, device="cpu").to(change.device)
        basis = _orthonormal(change @ _orthonormal(change.T @ _orthonormal(change @ probes)))
        projected = basis.T @ change
        missed = torch.addmm(change, basis, projected, alpha=-1).norm().item()
        if missed <= tolerance:
            break
        if rank == most:
            return None
        rank = min(4 * rank, most)
    left, singular, right = torch.linalg.svd(projected.cpu(), full_matrices=False)
    errors = (singular.square().flip(0).cumsum(0).flip(0) + missed**2).sqrt()  # Of stopping before each value.
    rank = int((errors > tolerance).sum())
    roots = singular[:rank].sqrt()
    return basis @ (left[:, :rank] * roots).to(basis.device), (roots[:, None] * right[:rank]).to(basis.device)


def _orthonormal(columns: Tensor) -> Tensor:
    """On the CPU, because not every device has a QR decomposition."""
    return torch.linalg.qr(columns.cpu()).Q.to(columns.device)


def merge(weight: Packed, change: Tensor, alpha: float = 1) -> Packed | None:
    """`weight + alpha * change` with the same codes, or None if the change is not of low rank.

    Only the change's own rounding noise is dropped, so taking a merged change away again gives the base itself.
    """
    precision = max(torch.finfo(change.dtype).eps, torch.finfo(weight.dtype).eps, _LEAST_TOLERANCE)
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
    """The base with these factors beside it."""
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
