"""Run a library's solver on a slab of rows at a time. On a whole weight, its temporaries can take gigabytes."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..layouts import LAYOUTS
from ..layouts.slabs import TILE
from ..packed import Packed, shape_of
from ..support.cancel import check_cancel

_CPU_VALUES = 1 << 20
_GPU_VALUES = 1 << 24


def slab_values(weight: Tensor) -> int:
    return _CPU_VALUES if weight.is_cpu else _GPU_VALUES


def by_slabs(weight: Tensor, solve: Callable[[Tensor], Packed]) -> Packed:
    """Solve slab by slab and join the results. Rows must be independent, and shared parts the same in every slab."""
    pieces = []
    for slab in weight.split(max(1, slab_values(weight) // weight.shape[1] // TILE) * TILE):
        check_cancel()
        pieces.append(solve(slab))
    if len(pieces) == 1:
        return pieces[0]
    is_shared = LAYOUTS[pieces[0].layout].is_shared
    parts = {
        name: torch.cat([piece.parts[name] for piece in pieces]) if part.ndim and not is_shared(name) else part
        for name, part in pieces[0].parts.items()
    }
    return replace(pieces[0], shape=shape_of(weight), codes=torch.cat([piece.codes for piece in pieces]), parts=parts)
