"""The layout of several weights stacked by rows, such as q, k and v projections that were quantized separately.

Each piece keeps its own scales. The pieces' tensors lie in one byte buffer, because ComfyUI moves only a fixed set of
tensors with a weight.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..packed import Packed
from .base import LAYOUTS, Layout, decode, register_layout

_ALIGNMENT = 256
"""GPU kernels need each tensor aligned."""
Run = tuple[int, int]
"""A range of rows, as its start and its length."""


def as_packed(weight: Tensor) -> Packed:
    """Wrap a float matrix so that it can be stacked with quantized ones."""
    return Packed(FLOAT, (weight.shape[0], weight.shape[1]), weight.dtype, weight, {"scale": weight.new_ones(())})


def stack(pieces: Sequence[Packed], runs: Sequence[Run]) -> Packed:
    """Stack the pieces by rows. `runs` selects and orders the ranges of stacked rows that make up the result."""
    shape = (sum(length for _, length in runs), pieces[0].shape[1])
    if all(_can_concatenate(piece, pieces[0]) for piece in pieces):
        names = [name for name in pieces[0].parts if not LAYOUTS[pieces[0].layout].is_shared(name)]
        parts = {name: select(torch.cat([piece.parts[name] for piece in pieces]), runs, 0) for name in names}
        codes = select(torch.cat([piece.codes for piece in pieces]), runs, 0)
        return replace(pieces[0], shape=shape, codes=codes, parts={**pieces[0].parts, **parts})
    described, chunks, size = [], [], 0
    for piece in pieces:
        places = {}
        for name, tensor in {"": piece.codes, **piece.parts}.items():
            places[name] = [size, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]
            data = tensor.contiguous().reshape(-1).view(torch.uint8)
            chunks += [data, data.new_zeros(-len(data) % _ALIGNMENT)]
            size += len(data) + len(chunks[-1])
        described.append([piece.layout, list(piece.shape), dict(piece.settings), places])
    settings = {"pieces": described, "runs": [list(run) for run in runs]}
    unused = chunks[0].new_ones((), dtype=torch.float32)  # A QuantizedTensor must have a scale.
    return Packed(STACKED, shape, pieces[0].dtype, torch.cat(chunks), {"scale": unused}, settings)


def _can_concatenate(piece: Packed, first: Packed) -> bool:
    """Return whether the piece's rows can be appended to the first piece's without changing the layout."""
    if not LAYOUTS[piece.layout].by_row or len(piece.codes) != piece.shape[0]:
        return False
    if (piece.layout, piece.settings, piece.parts.keys()) != (first.layout, first.settings, first.parts.keys()):
        return False
    return all(
        (part.is_meta or torch.equal(part, first.parts[name]))
        if LAYOUTS[piece.layout].is_shared(name)
        else part.shape[:1] == piece.shape[:1] and part.dtype == first.parts[name].dtype
        for name, part in piece.parts.items()
    )


def select(tensor: Tensor, runs: Sequence[Sequence[int]], dim: int) -> Tensor:
    if len(runs) == 1 and runs[0][1] == tensor.shape[dim]:
        return tensor
    return torch.cat([tensor.narrow(dim, start, length) for start, length in runs], dim)


def pieces_of(weight: Packed) -> list[Packed]:
    pieces = []
    for layout, shape, settings, places in weight.settings["pieces"]:
        tensors = {}
        for name, (start, dtype_name, sides) in places.items():
            dtype = getattr(torch, dtype_name)
            tensors[name] = weight.codes[start : start + math.prod(sides) * dtype.itemsize].view(dtype).view(sides)
        pieces.append(Packed(layout, tuple(shape), weight.dtype, tensors.pop(""), tensors, settings))
    return pieces


def _decode(weight: Packed) -> Tensor:
    return select(torch.cat([decode(piece) for piece in pieces_of(weight)]), weight.settings["runs"], 0)


FLOAT = register_layout(Layout("float", lambda weight: weight.codes.to(torch.float32, copy=True)))
STACKED = register_layout(Layout("stacked", _decode, label="joined layers that were quantized separately"))
