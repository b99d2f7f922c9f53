"""The grid of the 3 to 6 bit layout. It works in steps of int8: a row is first divided by its own scale."""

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

_GAUSSIAN = {3: (0.108, 0.338, 0.611, 1.0), 4: (0.051, 0.155, 0.265, 0.384, 0.511, 0.65, 0.809, 1.0)}
"""The upper half of each codebook: Lloyd's algorithm on normal weights, with the scale search inside its loop."""
_STEPS = {3: (0, -1, -2, -3, 1), 4: (0, -1, 1, 2, 3), 5: (0, -1, 1, 2, 3), 6: (0, 1, 2, 3, -1)}
"""The scales to try, in e4m3 steps from the one that puts a group's largest weight on the top level."""
_CELLS = 512
"""Half steps from -128 to 128. Two int8 values meet on a half step, so all of a cell has the same nearest one."""
_REACH = 512
"""GPTQ's table spans this many steps to each side, since its corrections can take a weight well past 127."""
_E4M3_OFFSET = (127 - 7) << 3
"""The exponent and first three mantissa bits of a float32, less this, are the byte of a normal e4m3."""
_NORMAL_BYTES = (8, 126)
_SAMPLE_VALUES, _LLOYD_ROUNDS, _LEAST_GAIN = 1 << 16, 24, 0.002


def scale_bytes(scales: Tensor) -> Tensor:
    """The nearest normal e4m3 of each positive float32, as int32. It needs no fp8 dtype, which some devices lack."""
    return ((scales.view(torch.int32) + (1 << 19)) >> 20).sub_(_E4M3_OFFSET).clamp_(*_NORMAL_BYTES)


def row_scales(rotated: Tensor) -> Tensor:
    """[O, 1]. Bounded below, because a scale of 0 turns an all-zero row into NaN."""
    return (rotated.abs().amax(1, keepdim=True) / 127).clamp_(min=1e-30)


@dataclass(frozen=True)
class NarrowGrid(Grid):
    """Its levels are the codes. Their values are rounded to int8 and so unevenly spaced; tables give the nearest."""

    bits: int
    codebook: Tensor
    """In ascending order. At 5 and 6 bits it is the whole numbers, and is not stored."""
    nearest_codes: Tensor
    nearest_values: Tensor
    """Both by a scale's byte and a weight's cell."""

    @classmethod
    def of(cls, bits: int, codebook: Tensor) -> "NarrowGrid":
        values = int8_levels(codebook)[: _NORMAL_BYTES[1] + 1]
        cells = (torch.arange(_CELLS, dtype=torch.float32, device=codebook.device) + 0.5 - _CELLS // 2) / 2
        codes = torch.searchsorted((values[:, 1:] + values[:, :-1]) / 2, cells.repeat(len(values), 1))
        return cls(GROUP_SIZE, bits, codebook, codes.flatten().float(), values.gather(1, codes).flatten())

    @classmethod
    def for_weight(cls, bits: int, weight: Tensor, rotation: int) -> "NarrowGrid":
        """Rotation makes nearly every weight normal. For the others, the codebook is fitted to a sample of rows."""
        if bits not in CODEBOOK_BITS:
            return cls.of(bits, whole_levels(bits, weight.device))
        half = torch.tensor(_GAUSSIAN[bits], dtype=torch.float32, device=weight.device)
        grid = cls.of(bits, torch.cat((-half.flip(0), half)))
        used = weight.any(1).nonzero().flatten()  # Rows of zeros are exact under any codebook.
        if not len(used):
            return grid
        sample = rotate(weight[used[:: -(-len(used) * weight.shape[1] // _SAMPLE_VALUES)]].float(), rotation)
        sample /= row_scales(sample)
        loss, codebook = grid._lloyd_step(sample)
        for _ in range(_LLOYD_ROUNDS):
            tried = cls.of(bits, codebook)
            new_loss, codebook = tried._lloyd_step(sample)
            if not new_loss < (1 - _LEAST_GAIN) * loss:
                break
            grid, loss = tried, new_loss
        return grid

    def _lloyd_step(self, rows: Tensor) -> tuple[float, Tensor]:
        """The squared error of the rows, and the codebook that is best for the codes and scales that they got."""
        rounded = search(rows, self)
        scales = rounded.by_row().repeat_interleave(self.group_size, dim=1)
        loss = self.rounded(rows, scales[None]).sub_(rows).square_().sum().item()
        # A product, since a GPU sums in no fixed order when it adds by index.
        members = rounded.levels.view(-1, 1) == torch.arange(len(self.codebook), device=rows.device)
        sums, powers = (torch.stack((rows, scales)) * scales).flatten(1) @ members.float()
        return loss, torch.where(powers > 0, sums / powers, self.codebook).sort().values

    def candidates(self, groups: Tensor) -> Tensor:
        top = 1 if self.bits in CODEBOOK_BITS else (1 << self.bits - 1) - 1
        middle = scale_bytes(groups.abs().amax(0) / top)
        tried = (middle + along_first(list(_STEPS[self.bits]), middle)).clamp_(*_NORMAL_BYTES)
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
        """[128 bytes of a scale, half steps out to the reach]: the nearest values, as shares of the reach."""
        table, margin = self.nearest_values.view(1, 1, -1, _CELLS), 2 * _REACH - _CELLS // 2
        return torch.nn.functional.pad(table, (margin, margin, 0, 128 - table.shape[2]), "replicate")[0, 0] / _REACH

    def columns(self, weights: Tensor, scales: Tensor) -> Columns:
        points = weights.new_empty(2, *weights.shape[:2], *scales.shape[2:])
        # The line of the scale's byte b has its middle at (b + 0.5) / 64 - 1.
        points[1] = ((scales.view(torch.int32) >> 20) - (_E4M3_OFFSET + 63.5)).div_(64)
        values = torch.div(weights.expand_as(points[0]), _REACH, out=points[0])
        return Columns(values, table_for(weights, (_REACH,)), nearest_by_table(self._wide_table, points))
