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
    """Row r depends only on row r of the codes and of each part that has more than one element."""


LAYOUTS: dict[str, Layout] = {}


def register_layout(layout: Layout) -> str:
    LAYOUTS[layout.name] = layout
    return layout.name


def decode(packed: Packed, dtype: torch.dtype = torch.float32) -> Tensor:
    rows, columns = packed.shape
    return LAYOUTS[packed.layout].decode(packed)[:rows, :columns].to(dtype).contiguous()


def decode_rows(packed: Packed, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The given rows of the matrix. A layout that is stored by row decodes no others."""
    if not LAYOUTS[packed.layout].by_row:
        return decode(packed, dtype).index_select(0, rows)
    chosen = packed.map(lambda part: part.index_select(0, rows) if part.numel() > 1 else part)
    return decode(replace(chosen, shape=(len(rows), packed.shape[1])), dtype)
