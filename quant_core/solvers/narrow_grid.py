"""The quantization grid of W3A8 to W6A8. Its unit is one int8 step, so a row is first divided by its own scale."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from ..layouts.codes import table_for
from ..layouts.narrow_int8 import CODEBOOK_BITS, GROUP_SIZE, int8_levels, whole_levels
from ..layouts.rotation import rotate
from .cells import nearest_by_table
from .grids import Columns, Grid, along_first
from .scale_search import search

_GAUSSIAN_CODEBOOKS = {3: (0.108, 0.338, 0.611, 1.0), 4: (0.051, 0.155, 0.265, 0.384, 0.511, 0.65, 0.809, 1.0)}
"""The positive half of each codebook, from Lloyd's algorithm on Gaussian weights with scale search in its loop."""
_SCALE_STEPS = {3: (0, -1, -2, -3, 1), 4: (0, -1, 1, 2, 3), 5: (0, -1, 1, 2, 3), 6: (0, 1, 2, 3, -1)}
"""The scales to try, in e4m3 steps from the one that puts a group's largest weight on the top level."""
_CELLS = 512
"""The look-up tables have one cell per half step from -128 to 128. Every rounding boundary is a cell edge."""
_TABLE_RANGE = 512
"""GPTQ's table covers plus and minus this many steps, since its corrections can take a weight well past 127."""
_E4M3_OFFSET = (127 - 7) << 3
"""Subtracting this from a float32's exponent and top three mantissa bits gives the byte of a normal e4m3."""
_NORMAL_BYTES = (8, 126)
_SAMPLE_VALUES, _LLOYD_ROUNDS, _MIN_IMPROVEMENT = 1 << 16, 24, 0.002


def scale_bytes(scales: Tensor) -> Tensor:
    """Return the byte of the nearest normal e4m3, as int32. This needs no fp8 dtype, which some devices lack."""
    return ((scales.view(torch.int32) + (1 << 19)) >> 20).sub_(_E4M3_OFFSET).clamp_(*_NORMAL_BYTES)


def row_scales(rotated: Tensor) -> Tensor:
    """Return the int8 scale of each row, [O, 1]. It is clamped, because a scale of 0 turns an all-zero row into NaN."""
    return (rotated.abs().amax(1, keepdim=True) / 127).clamp_(min=1e-30)


@dataclass(frozen=True)
class NarrowGrid(Grid):
    """A grid whose levels are the codes. Their values are rounded to int8 and so uneven; tables find the nearest."""

    bits: int
    codebook: Tensor
    """The codes' values in ascending order. At 5 and 6 bits they are the integers, and files do not store them."""
    nearest_codes: Tensor
    nearest_values: Tensor
    """Both tables are indexed by a scale's byte and a weight's cell."""

    @classmethod
    def of(cls, bits: int, codebook: Tensor) -> "NarrowGrid":
        values = int8_levels(codebook)[: _NORMAL_BYTES[1] + 1]
        cells = (torch.arange(_CELLS, dtype=torch.float32, device=codebook.device) + 0.5 - _CELLS // 2) / 2
        codes = torch.searchsorted((values[:, 1:] + values[:, :-1]) / 2, cells.repeat(len(values), 1))
        return cls(GROUP_SIZE, bits, codebook, codes.flatten().float(), values.gather(1, codes).flatten())

    @classmethod
    def for_weight(cls, bits: int, weight: Tensor, rotation: int) -> "NarrowGrid":
        """Make the grid for a weight. A codebook starts as the Gaussian one, and is refined on a sample of rows.

        The Hadamard rotation makes nearly every weight Gaussian, so the refinement matters only for the exceptions.
        """
        if bits not in CODEBOOK_BITS:
            return cls.of(bits, whole_levels(bits, weight.device))
        half = torch.tensor(_GAUSSIAN_CODEBOOKS[bits], dtype=torch.float32, device=weight.device)
        grid = cls.of(bits, torch.cat((-half.flip(0), half)))
        nonzero_rows = weight.any(1).nonzero().flatten()  # Rows of zeros are exact under any codebook.
        if not len(nonzero_rows):
            return grid
        sample = rotate(
            weight[nonzero_rows[:: -(-len(nonzero_rows) * weight.shape[1] // _SAMPLE_VALUES)]].float(), rotation
        )
        sample /= row_scales(sample)
        loss, codebook = grid._lloyd_step(sample)
        for _ in range(_LLOYD_ROUNDS):
            candidate = cls.of(bits, codebook)
            new_loss, codebook = candidate._lloyd_step(sample)
            if not new_loss < (1 - _MIN_IMPROVEMENT) * loss:
                break
            grid, loss = candidate, new_loss
        return grid

    def _lloyd_step(self, rows: Tensor) -> tuple[float, Tensor]:
        """Run one step of Lloyd's algorithm. Returns the rows' squared error, and the best codebook for their codes."""
        rounded = search(rows, self)
        scales = rounded.by_row().repeat_interleave(self.group_size, dim=1)
        loss = self.rounded(rows, scales[None]).sub_(rows).square_().sum().item()
        # Sum with a matmul, because `index_add` is not deterministic on a GPU.
        members = rounded.levels.view(-1, 1) == torch.arange(len(self.codebook), device=rows.device)
        sums, powers = (torch.stack((rows, scales)) * scales).flatten(1) @ members.float()
        return loss, torch.where(powers > 0, sums / powers, self.codebook).sort().values

    def candidates(self, groups: Tensor) -> Tensor:
        top = 1 if self.bits in CODEBOOK_BITS else (1 << self.bits - 1) - 1
        middle = scale_bytes(groups.abs().amax(0) / top)
        tried = (middle + along_first(list(_SCALE_STEPS[self.bits]), middle)).clamp_(*_NORMAL_BYTES)
        return (tried.add_(_E4M3_OFFSET) << 20).view(torch.float32)[None]

    def _look_up(self, table: Tensor, values: Tensor, qparams: Tensor) -> Tensor:
        cells = (values * 2).add_(_CELLS // 2).clamp_(0, _CELLS - 1).int()
        index = cells + (qparams[0].view(torch.int32) >> 20).sub_(_E4M3_OFFSET).mul_(_CELLS)
        return table.index_select(0, index.flatten()).view(index.shape)

    def levels(self, values: Tensor, qparams: Tensor) -> Tensor:
        return self._look_up(self.nearest_codes, values, qparams)

    def rounded(self, values: Tensor, qparams: Tensor) -> Tensor:
        return self._look_up(self.nearest_values, values, qparams)

    @functools.cached_property
    def _wide_table(self) -> Tensor:
        """The nearest values, divided by `_TABLE_RANGE`, as [128 scale bytes, half steps over that range]."""
        table, margin = self.nearest_values.view(1, 1, -1, _CELLS), 2 * _TABLE_RANGE - _CELLS // 2
        return (
            torch.nn.functional.pad(table, (margin, margin, 0, 128 - table.shape[2]), "replicate")[0, 0] / _TABLE_RANGE
        )

    def columns(self, weights: Tensor, scales: Tensor) -> Columns:
        points = weights.new_empty(2, *weights.shape[:2], *scales.shape[2:])
        # In `grid_sample`'s coordinates, the table's line for the scale byte b is centred at (b + 0.5) / 64 - 1.
        points[1] = ((scales.view(torch.int32) >> 20) - (_E4M3_OFFSET + 63.5)).div_(64)
        values = torch.div(weights.expand_as(points[0]), _TABLE_RANGE, out=points[0])
        return Columns(values, table_for(weights, (_TABLE_RANGE,)), nearest_by_table(self._wide_table, points))
