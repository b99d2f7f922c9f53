"""The values that a layout can store, and the scales that are worth trying for a group of weights.

`qparams` are a group's quantization parameters: a tensor whose first dimension holds the scale and then, if the grid
has one, the offset. A stored level stands for `level * scale + offset`.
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
_E2M1_REACH = 256
"""The table of E2M1 levels spans this much to each side. Two levels meet on a multiple of a quarter."""


def along_first(values: list[float], like: Tensor) -> Tensor:
    return table_for(like, tuple(values), like.dtype).view(-1, *[1] * like.ndim)


def _ratios(first: float, last: float, count: int, like: Tensor) -> Tensor:
    """1, which is the library's own choice, and then evenly spaced factors."""
    return along_first([1.0, *(first + (last - first) * step / (count - 1) for step in range(count))], like)


def _storable(scales: Tensor, dtype: torch.dtype) -> Tensor:
    return scales.to(dtype).float().clamp_(max(_SMALLEST_SCALE, torch.finfo(dtype).tiny / 1024), torch.finfo(dtype).max)


@dataclass(frozen=True)
class Rounded:
    levels: Tensor
    """[O, I], in float32."""
    qparams: Tensor
    """[1 or 2, groups], in the order of the flattened matrix."""

    def by_row(self, part: int = 0) -> Tensor:
        """The scales, or with 1 the offsets, as [O, groups in a row]."""
        return self.qparams[part].reshape(len(self.levels), -1).clone()


@dataclass(frozen=True)
class Columns:
    """Columns that GPTQ rounds one after another, in the unit in which their grid needs the fewest launches."""

    values: Tensor
    """[block, column, candidate, row]. GPTQ adds its corrections in place."""
    unit: Tensor
    """The weight that a value of 1 stands for. It is the same for all columns."""
    nearest: Callable[[int], Tensor]
    """The nearest storable values [block, 1, candidate, row] to those that a column now has."""


@dataclass(frozen=True)
class Grid:
    group_size: int
    """Weights that share a scale, counted along the rows."""

    def nearest(self, values: Tensor) -> Tensor:
        """The nearest levels, as a new tensor."""
        raise NotImplementedError

    def candidates(self, groups: Tensor) -> Tensor:
        """Qparams [1 or 2, candidates, ...] that the layout can store, for weights [group, ...]."""
        raise NotImplementedError

    def levels(self, values: Tensor, qparams: Tensor) -> Tensor:
        return self.nearest((values - qparams[1] if len(qparams) > 1 else values) / qparams[0])

    def rounded(self, values: Tensor, qparams: Tensor) -> Tensor:
        scaled = self.levels(values, qparams).mul_(qparams[0])
        return scaled.add_(qparams[1]) if len(qparams) > 1 else scaled

    def columns(self, weights: Tensor, scales: Tensor) -> Columns:
        """Both are [block, column, candidate, row], or broadcast to that. Any offset has been taken off the weights."""
        if scales.shape[1] > 1:
            own = scales[None].split(1, dim=2)
            each = (values := weights.expand_as(scales).clone()).split(1, dim=1)
            return Columns(values, table_for(weights, (1,)), lambda column: self.rounded(each[column], own[column]))
        each = (values := weights / scales).split(1, dim=1)
        return Columns(values, scales, lambda column: self.nearest(each[column]))


@functools.cache
def _e2m1_table(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        centres = cell_centres(8 * _E2M1_REACH, device) * _E2M1_REACH
        return nearest_e2m1(centres.abs()).copysign_(centres)[None] / _E2M1_REACH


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
        unit = scales * _E2M1_REACH
        points = weights.new_zeros(2, *weights.shape[:2], *scales.shape[2:])
        values = torch.div(weights, unit, out=points[0])
        return Columns(values, unit, nearest_by_table(_e2m1_table(weights.device), points))

    def candidates(self, groups: Tensor) -> Tensor:
        wanted = groups.abs().amax(0) / (6 if self.bits == 4 else 448)
        unclipped = (wanted.view(torch.int32) + 0x7FFFFF) >> 23
        return ((unclipped + along_first([0, -1, 1], unclipped)).clamp_(1, 254) << 23).view(torch.float32)[None]

    def encode(self, rounded: Rounded) -> tuple[Tensor, Tensor]:
        """The codes [O, I] and the scales [O, groups in a row], each one to a byte."""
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
        # Four-over-six's global scale, which leaves room for a block's largest value to land below 4.
        return cls(16, unit=(torch.maximum(-low, high).float().clamp(min=_SMALLEST_SCALE) / 1536).item())

    def candidates(self, groups: Tensor) -> Tensor:
        """Neighbouring e4m3 values, which put the largest weight anywhere from about 3.5 to 7."""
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
    """Whole numbers from `low` to `high`, under scales of the given dtype."""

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
    """Integers with an offset: a whole number of steps if `zero_point`, else any value of the dtype."""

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
    """Any levels from -1 to 1, under float32 scales."""

    values: Tensor
    """In ascending order."""
    signed: bool
    """Also try negative scales, which mirror a table that has more levels on one side."""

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
