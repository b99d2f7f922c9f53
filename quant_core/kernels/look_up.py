"""Rows of a packed table, without decoding the others."""

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ..layouts import LAYOUTS, decode, decode_rows
from ..layouts.slabs import TILE, slabs
from ..packed import Packed
from ..tensor import unwrap


def _from_slabs(table: Packed, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Where scales are tiled or run across rows, the least that can be decoded is a slab."""
    pieces = slabs(table, TILE)
    if len(pieces) == 1:
        return decode_rows(table, rows, dtype)
    values, owners = table.codes.new_empty((len(rows), table.shape[1]), dtype=dtype), rows // TILE
    for index in owners.unique().tolist():
        if index < 0:
            raise IndexError("index out of range in self")
        values[owners == index] = decode(pieces[index], dtype)[rows[owners == index] % TILE]
    return values


def look_up(weight: QuantizedTensor, indices: Tensor, dtype: torch.dtype) -> Tensor:
    """The rows are gathered where the table lies, and only they travel."""
    table, rows = unwrap(weight), indices.flatten().to(weight.device)
    gather = decode_rows if LAYOUTS[table.layout].by_row or torch.compiler.is_compiling() else _from_slabs
    return gather(table, rows, dtype).to(indices.device).view(*indices.shape, weight.shape[1])
