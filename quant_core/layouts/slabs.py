"""Split a packed weight into slabs: ranges of rows that are packed weights themselves and share its memory."""

from dataclasses import replace

from torch import Tensor

from ..packed import Packed
from .base import LAYOUTS, Axis

TILE = 128
"""Swizzled scales come in tiles of this many rows, so a slab starts on a multiple of it."""


def _cut(weight: Packed, name: str, tensor: Tensor, rows: int) -> list[Tensor] | None:
    """Split the codes (named "") or a part into one piece per slab. Returns None if its shape does not allow that."""
    layout, total = LAYOUTS[weight.layout], weight.shape[0]
    count = -(-total // rows)
    if tensor.numel() == 1 or layout.is_shared(name):
        return [tensor] * count
    axis = layout.axis(weight, name) if name and layout.axis else Axis()
    if axis.swizzled:
        return list(tensor.reshape(-(-total // TILE) * TILE, -1).split(rows))
    pieces = list(tensor.split(rows // axis.rows, axis.dim)) if rows % axis.rows == 0 else []
    return pieces if len(pieces) == count and tensor.shape[axis.dim] >= total // axis.rows else None


def slabs(weight: Packed, rows: int) -> list[Packed]:
    """Split into slabs of `rows` rows, a multiple of `TILE`. A weight that cannot be split is returned whole."""
    (total, columns), layout = weight.shape, LAYOUTS[weight.layout]
    if total > rows and layout.split:
        return layout.split(weight, rows)
    if total <= rows or not (layout.by_row or layout.axis):
        return [weight]
    cuts = {}
    for name, tensor in {"": weight.codes, **weight.parts}.items():
        if (pieces := _cut(weight, name, tensor, rows)) is None:
            return [weight]
        cuts[name] = pieces
    codes = cuts.pop("")
    return [
        replace(
            weight,
            shape=(min(rows, total - start), columns),
            codes=codes[index],
            parts={name: pieces[index] for name, pieces in cuts.items()},
        )
        for index, start in enumerate(range(0, total, rows))
    ]
