"""Quantization grids: the values that a layout can store, and the scales that are worth trying for a group.

`qparams` are a group's quantization parameters: a tensor whose first dimension holds the scale and then, if the grid
has one, the offset. A stored level dequantizes to `level * scale + offset`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..layouts.codes import table_for
from ..layouts.scales import as_bytes
from .cells import cell_centres, nearest_by_table
from .four_over_six import e2m1_codes, nearest_e2m1

_SMALLEST_SCALE = 1e-30
_E2M1_TABLE_RANGE = 256
"""The E2M1 look-up table covers plus and minus this value, in cells of 1/4. Every rounding boundary is a cell edge."""


def along_first(values: list[float], like: Tensor) -> Tensor:
    """Return the values along a new first dimension, so that they broadcast against `like`."""
    return table_for(like, tuple(values), like.dtype).view(-1, *[1] * like.ndim)


def _ratios(first: float, last: float, count: int, like: Tensor) -> Tensor:
    """Return factors for a scale: 1, which is the plain absmax scale, and then `count` evenly spaced ones."""
    return along_first([1.0, *(first + (last - first) * step / (count - 1) for step in range(count))], like)


def _storable(scales: Tensor, dtype: torch.dtype) -> Tensor:
    return scales.to(dtype).float().clamp_(max(_SMALLEST_SCALE, torch.finfo(dtype).tiny / 1024), torch.finfo(dtype).max)


@dataclass(frozen=True)
class Rounded:
    """A solver's result: the level of each weight, and the quantization parameters of each group."""

    levels: Tensor
    """The levels as float32 [O, I]."""
    qparams: Tensor
    """The parameters as [1 or 2, groups], in the order of the flattened matrix."""

    def by_row(self, part: int = 0) -> Tensor:
        """Return the scales (part 0) or the offsets (part 1) as [O, groups in a row]."""
        return self.qparams[part].reshape(len(self.levels), -1).clone()


@dataclass(frozen=True)
class Columns:
    """Columns that GPTQ rounds one after another, scaled so that rounding takes the fewest kernel launches."""

    values: Tensor
    """The scaled weights as [block, column, candidate, row]. GPTQ adds its error corrections in place."""
    unit: Tensor
    """The factor that turns `values` back into weights. It is the same for all columns."""
    nearest: Callable[[int], Tensor]
    """Rounds the current values of one column to the grid, giving [block, 1, candidate, row]."""


@dataclass(frozen=True)
class Grid:
    """The base class of grids. A subclass defines round-to-nearest and the candidate scales for one number format."""

    group_size: int
    """The number of consecutive weights in a row that share a scale."""

    def nearest(self, values: Tensor) -> Tensor:
        """Round values, already divided by their scale, to the nearest levels. Returns a new tensor."""
        raise NotImplementedError

    def candidates(self, groups: Tensor) -> Tensor:
        """Return storable qparams [1 or 2, candidates, ...] to try for the weights [group, ...]."""
        raise NotImplementedError

    def levels(self, values: Tensor, qparams: Tensor) -> Tensor:
        return self.nearest((values - qparams[1] if len(qparams) > 1 else values) / qparams[0])

    def rounded(self, values: Tensor, qparams: Tensor) -> Tensor:
        scaled = self.levels(values, qparams).mul_(qparams[0])
        return scaled.add_(qparams[1]) if len(qparams) > 1 else scaled

    def columns(self, weights: Tensor, scales: Tensor) -> Columns:
        """Prepare columns for GPTQ. Any offset has already been subtracted from the weights.

        Both arguments are [block, column, candidate, row], or broadcast to that shape.
        """
        if scales.shape[1] > 1:
            column_scales = scales[None].split(1, dim=2)
            column_values = (values := weights.expand_as(scales).clone()).split(1, dim=1)
            return Columns(
                values,
                table_for(weights, (1,)),
                lambda column: self.rounded(column_values[column], column_scales[column]),
            )
        column_values = (values := weights / scales).split(1, dim=1)
        return Columns(values, scales, lambda column: self.nearest(column_values[column]))


@functools.cache
def _e2m1_table(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        centres = cell_centres(8 * _E2M1_TABLE_RANGE, device) * _E2M1_TABLE_RANGE
        return nearest_e2m1(centres.abs()).copysign_(centres)[None] / _E2M1_TABLE_RANGE


@dataclass(frozen=True)
class Microscaled(Grid):
    """E2M1 or e4m3 levels under scales that are powers of two."""

    bits: int = 4

    def nearest(self, values: Tensor) -> Tensor:
        if self.bits == 8:
            return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()
        return nearest_e2m1(values.abs()).copysign_(values)

    def columns(self, weights: Tensor, scales: Tensor) -> Columns:
        if self.bits == 8 or scales.shape[1] > 1:
            return super().columns(weights, scales)
        unit = scales * _E2M1_TABLE_RANGE
        points = weights.new_zeros(2, *weights.shape[:2], *scales.shape[2:])
        values = torch.div(weights, unit, out=points[0])
        return Columns(values, unit, nearest_by_table(_e2m1_table(weights.device), points))

    def candidates(self, groups: Tensor) -> Tensor:
        wanted = groups.abs().amax(0) / (6 if self.bits == 4 else 448)
        unclipped = (wanted.view(torch.int32) + 0x7FFFFF) >> 23
        return ((unclipped + along_first([0, -1, 1], unclipped)).clamp_(1, 254) << 23).view(torch.float32)[None]

    def encode(self, rounded: Rounded) -> tuple[Tensor, Tensor]:
        """Return the codes [O, I] and the scales [O, groups in a row], with one byte for each."""
        levels, scales = rounded.levels, self._scale_bytes(rounded.by_row())
        if self.bits == 8:
            return levels.to(torch.float8_e4m3fn).view(torch.uint8), scales
        return e2m1_codes(levels.abs(), levels), scales

    def _scale_bytes(self, scales: Tensor) -> Tensor:
        return as_bytes(scales, "e8m0")


@dataclass(frozen=True)
class Nvfp4Grid(Microscaled):
    """E2M1 levels under e4m3 scales, which are multiples of `unit`."""

    unit: float = 1.0

    @classmethod
    def for_weight(cls, weight: Tensor) -> "Nvfp4Grid":
        low, high = weight.aminmax()
        # Use four-over-six's global scale, which leaves room to scale a block's largest value to below 4.
        return cls(16, unit=(torch.maximum(-low, high).float().clamp(min=_SMALLEST_SCALE) / 1536).item())

    def candidates(self, groups: Tensor) -> Tensor:
        """Try neighbouring e4m3 scales, which map the group's largest weight to anywhere from about 3.5 to 7."""
        wanted = (groups.abs().amax(0) / (6 * self.unit)).clamp_(max=448)
        middle = wanted.to(torch.float8_e4m3fn).view(torch.uint8).int()
        codes = (middle + along_first([0, -2, -1, 1, 2, 3, 4, 5, 6], middle)).clamp_(1, 126)
        return codes.to(torch.uint8).view(torch.float8_e4m3fn).float().mul_(self.unit)[None]

    def _scale_bytes(self, scales: Tensor) -> Tensor:
        return (scales / self.unit).to(torch.float8_e4m3fn).view(torch.uint8)


@dataclass(frozen=True)
class Float8Grid(Microscaled):
    """e4m3 levels under float scales."""

    bits: int = 8
    dtype: torch.dtype = torch.float32

    def candidates(self, groups: Tensor) -> Tensor:
        scale = groups.abs().amax(0) / 448
        return _storable(scale * _ratios(1.1, 1.9, 7, scale), self.dtype)[None]


@dataclass(frozen=True)
class Integers(Grid):
    """Integer levels from `low` to `high`, under scales of the given dtype."""

    low: int
    high: int
    dtype: torch.dtype = torch.float32

    def nearest(self, values: Tensor) -> Tensor:
        return values.round().clamp_(self.low, self.high)

    def candidates(self, groups: Tensor) -> Tensor:
        scale = groups.abs().amax(0) * (2 / (self.high - self.low))
        # The fewer the levels and the longer the group, the more it pays to clip its largest weights.
        smallest = 0.9 if self.high > 7 else 0.75 if self.group_size <= 64 else 0.5
        return _storable(scale * _ratios(smallest, 1.1 if self.high == 7 else 1.01, 13, scale), self.dtype)[None]


@dataclass(frozen=True)
class ShiftedIntegers(Integers):
    """Asymmetric integers.

    The offset is an integer zero point if `zero_point`, and otherwise any value of the dtype.
    """

    zero_point: bool = True

    def candidates(self, groups: Tensor) -> Tensor:
        low, high = groups.aminmax(dim=0)
        if self.zero_point:
            low, high = low.clamp(max=0), high.clamp(min=0)
        cut = (0.003 if self.high > 7 else 0.02 if self.group_size <= 64 else 0.04) * (high - low)
        ends = [(below, above) for below in range(4) for above in range(4)]
        low = low + cut * along_first([below for below, _ in ends], cut)
        high = high - cut * along_first([above for _, above in ends], cut)
        scale = _storable((high - low) / (self.high - self.low), self.dtype)
        if self.zero_point:
            return torch.stack((scale, (self.low - low / scale).round_().clamp_(self.low, self.high) * -scale))
        return torch.stack((scale, (low - self.low * scale).to(self.dtype).float()))


@dataclass(frozen=True)
class CodebookGrid(Grid):
    """A codebook of levels from -1 to 1, such as NF4's, under float32 scales."""

    values: Tensor
    """The codebook, in ascending order."""
    signed: bool
    """Whether to try negative scales too, which mirror a codebook that has more levels on one side."""

    @functools.cached_property
    def _midpoints(self) -> Tensor:
        return (self.values[1:] + self.values[:-1]) / 2

    def indices(self, values: Tensor) -> Tensor:
        return torch.bucketize(values.contiguous(), self._midpoints, out_int32=True)

    def nearest(self, values: Tensor) -> Tensor:
        return self.values.index_select(0, self.indices(values).flatten()).view(values.shape)

    def candidates(self, groups: Tensor) -> Tensor:
        largest = groups.abs().amax(0)
        ratios = _ratios(0.8, 1.1, 6, largest) if self.signed else _ratios(0.75, 1.55, 13, largest)
        scales = _storable(largest * ratios, torch.float32)
        return (torch.cat((scales, -scales)) if self.signed else scales)[None]
