"""Look up rows of a quantized embedding table without dequantizing the whole table."""

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ..layouts import LAYOUTS, decode, decode_rows
from ..layouts.slabs import TILE, slabs
from ..packed import Packed
from ..tensor import unwrap


def _from_slabs(table: Packed, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Look up rows by decoding their slabs, for a layout whose scales are swizzled or span rows."""
    pieces = slabs(table, TILE)
    if len(pieces) == 1:
        return decode_rows(table, rows, dtype)
    values, slab_of_row = table.codes.new_empty((len(rows), table.shape[1]), dtype=dtype), rows // TILE
    for index in slab_of_row.unique().tolist():
        if index < 0:
            raise IndexError("index out of range in self")
        values[slab_of_row == index] = decode(pieces[index], dtype)[rows[slab_of_row == index] % TILE]
    return values


def look_up(weight: QuantizedTensor, indices: Tensor, dtype: torch.dtype) -> Tensor:
    """Gather the rows on the table's device, and move only those rows to the device of the indices."""
    table, rows = unwrap(weight), indices.flatten().to(weight.device)
    gather = decode_rows if LAYOUTS[table.layout].by_row or torch.compiler.is_compiling() else _from_slabs
    return gather(table, rows, dtype).to(indices.device).view(*indices.shape, weight.shape[1])
