"""Cut a packed weight into slabs of rows, each a packed weight over the same bytes."""

from dataclasses import replace

from torch import Tensor

from ..packed import Packed
from .base import COLUMN_PARTS, LAYOUTS
from .bitsandbytes import BNB_4BIT, block_scales
from .microscaled import MXFP8, NVFP4
from .narrow_int8 import NARROW_INT8
from .torchao import TORCHAO

TILE = 128
"""Swizzled scales come in tiles of this many rows, so a slab starts on a multiple of it."""
SHARED_PARTS = (*COLUMN_PARTS, "codebook", "pre_scale", "act_pre_scale", "act_quant_scale", "act_quant_zero_point")


def _cut(weight: Packed, name: str, tensor: Tensor, rows: int) -> list[Tensor] | None:
    """Each slab's share of one tensor, or None if it cannot be told."""
    total, data = weight.shape[0], weight.settings.get("_data", {})
    count = -(-total // rows)
    if tensor.numel() == 1 or name in SHARED_PARTS:
        return [tensor] * count
    if (name == "block_scale" and weight.layout in (NVFP4, MXFP8)) or (
        name == "scale" and data.get("is_swizzled_scales")
    ):
        return list(tensor.reshape(-(-total // TILE) * TILE, -1).split(rows))
    if name and weight.settings.get("_type") == "Int4Tensor":
        return list(tensor.split(rows, dim=1))
    if name and weight.layout == TORCHAO and total % len(tensor) == 0:
        height = total // len(tensor)
    else:
        height = weight.settings.get("block", (1,))[0] if name else 1
    pieces = list(tensor.split(rows // height)) if rows % height == 0 else []
    return pieces if len(pieces) == count and len(tensor) >= total // height else None


def _four_bit(weight: Packed, rows: int) -> list[Packed]:
    """Its blocks run across rows, and the nested scales across those."""
    total, columns = weight.shape
    if rows * columns % weight.settings["blocksize"]:
        return [weight]
    scales = block_scales(weight).split(rows * columns // weight.settings["blocksize"])
    pieces = weight.codes.split(rows * columns // 2)
    return [
        replace(
            weight,
            shape=(min(rows, total - start), columns),
            codes=codes,
            parts={"absmax": absmax, "quant_map": weight.parts["quant_map"]},
        )
        for start, codes, absmax in zip(range(0, total, rows), pieces, scales, strict=True)
    ]


def slabs(weight: Packed, rows: int) -> list[Packed]:
    """Slabs of `rows` rows, a multiple of `TILE`. A weight that cannot be cut comes back whole."""
    total, columns = weight.shape
    if total <= rows:
        return [weight]
    if weight.layout == BNB_4BIT:
        return _four_bit(weight, rows)
    if not LAYOUTS[weight.layout].by_row and weight.layout not in (NVFP4, MXFP8, NARROW_INT8, TORCHAO):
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
