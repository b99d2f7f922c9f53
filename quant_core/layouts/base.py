"""The table of layouts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..packed import Packed


@dataclass(frozen=True)
class Layout:
    name: str
    decode: Callable[[Packed], Tensor]
    """The float32 matrix, in plain torch with no fp8 dtype, so that it runs on every device. May be padded."""
    padding: int = 1
    """Files round both sides of the matrix up to a multiple of this."""
    by_row: bool = False
    """Row r depends only on row r of the codes and of each part that has a row for each."""
    byte_scales: Callable[[Packed], list[Tensor]] = lambda weight: []
    """The scales that are held as bytes, decoded, so that a file's can be checked."""
    label: str = ""
    """A name for reports, with settings in braces."""


LAYOUTS: dict[str, Layout] = {}
COLUMN_PARTS = ("g_idx", "input_scale", "input_zero_point")
"""Parts that all rows share."""


def register_layout(layout: Layout) -> str:
    LAYOUTS[layout.name] = layout
    return layout.name


def decode(packed: Packed, dtype: torch.dtype = torch.float32) -> Tensor:
    rows, columns = packed.shape
    return LAYOUTS[packed.layout].decode(packed)[:rows, :columns].to(dtype).contiguous()


def decode_rows(packed: Packed, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The given rows of the matrix. A layout that is stored by row decodes no others."""
    own = {name: part for name, part in packed.parts.items() if part.numel() > 1 and name not in COLUMN_PARTS}
    if not LAYOUTS[packed.layout].by_row or any(len(t) != packed.shape[0] for t in (packed.codes, *own.values())):
        return decode(packed, dtype).index_select(0, rows)
    if not len(rows):
        return packed.codes.new_empty((0, packed.shape[1]), dtype=dtype)
    parts = {**packed.parts, **{name: part.index_select(0, rows) for name, part in own.items()}}
    codes = packed.codes.index_select(0, rows)
    return decode(replace(packed, shape=(len(rows), packed.shape[1]), codes=codes, parts=parts), dtype)


def label(packed: Packed) -> str:
    return LAYOUTS[packed.layout].label.format_map(packed.settings) or packed.layout
