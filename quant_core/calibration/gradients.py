"""Sum the gradients that reach each layer's outputs into a Hessian, which lets the solver's rows correct each other."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from ..solvers.hessians import Hessian
from .moments import HessianAccumulator, SummingSchedule
from .triangles import stored_shape

_LARGEST_BLOCK, _SMALLEST_BLOCK = 128, 16
"""128 is the usual size of an attention head. A whole Hessian from the few tokens of the probes would fit chance."""
_SHARE_OF_MEMORY = 1 / 4
_TOKENS_PER_ROW = 8
"""A Hessian is used only if it saw at least this many tokens for each row of a block."""


def _block_size(rows: int, largest: int) -> int:
    """Return the largest block size that divides the rows, or 0 if that would be too small to gain anything."""
    return max((size for size in range(_SMALLEST_BLOCK, largest + 1) if rows % size == 0), default=0)


def output_bytes(heights: Sequence[int], largest: int = _LARGEST_BLOCK) -> int:
    """Return the size of the Hessians for layers with these numbers of outputs."""
    sizes = {rows: _block_size(rows, largest) for rows in set(heights)}
    return sum(4 * math.prod(stored_shape(rows, sizes[rows])) for rows in heights if sizes[rows])


def largest_block(heights: Sequence[int], memory: int, needed_by_inputs: int, wanted_by_inputs: int) -> int:
    """Return the block size that `memory` allows, or 0. Where it is short, the inputs' Hessians get most of it."""
    allowed = max(memory - wanted_by_inputs, min(memory * _SHARE_OF_MEMORY, memory - needed_by_inputs))
    sizes = (_LARGEST_BLOCK, _LARGEST_BLOCK // 2, _LARGEST_BLOCK // 4)
    return next((size for size in sizes if output_bytes(heights, size) <= allowed), 0)


class OutputHessians:
    """The running sums for all layers of a model."""

    def __init__(self, largest: int, earlier: Mapping[str, Hessian]) -> None:
        """`largest` is the block size for new Hessians. With 0, only those in `earlier` are added to."""
        self._largest = largest
        self._sums = {name: HessianAccumulator(old.side, SummingSchedule(), 0, old) for name, old in earlier.items()}

    def add(self, name: str, gradient: Tensor) -> None:
        """Add one backward pass. It counts by its tokens, since the size of its gradients is largely chance."""
        gradient = gradient.reshape(-1, gradient.shape[-1]).float()
        if name not in self._sums and (size := _block_size(gradient.shape[1], self._largest)):
            self._sums[name] = HessianAccumulator(size, SummingSchedule(), 0)
        if name in self._sums:
            gradient = gradient[gradient.any(1)]  # Padding gets no gradient, and must not count as samples.
            if len(gradient) and 0 < (power := gradient.square().mean().item()) < math.inf:
                self._sums[name].add(gradient / math.sqrt(power))

    def result(self) -> dict[str, Hessian]:
        hessians = {name: running.hessian() for name, running in self._sums.items()}
        return {name: h for name, h in hessians.items() if h and h.samples >= _TOKENS_PER_ROW * h.side}
