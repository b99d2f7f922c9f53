"""The W3A8 to W6A8 methods, whose weights expand to int8 and so run on the int8 matmul.

The layout is comfy-kitchen's, and the solver is this pack's own.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..kernels import hardware
from ..layouts import ROTATION
from ..layouts.narrow_int8 import CODEBOOK_BITS, FAST_ROTATION, GROUP_SIZE, NARROW_INT8, as_int8, pack_planes
from ..layouts.rotation import fitting_rotation, rotate
from ..packed import Packed, shape_of
from ..solvers.by_slabs import by_slabs
from ..solvers.grids import Rounded
from ..solvers.narrow_grid import NarrowGrid, row_scales, scale_bytes
from ..solvers.scale_search import Solver, search
from .comfy_kitchen import BACKEND
from .packed import Method, balance_option, float_activations_option, method


@dataclass(frozen=True)
class Rung(Method):
    """The base of W3A8 to W6A8, which differ only in `bits`."""

    layout = NARROW_INT8
    sides = (1, 64)
    takes_calibration = True
    bits: ClassVar[int]

    float_activations: bool = float_activations_option()
    balance_columns: bool = balance_option()

    @classmethod
    def fast_on(cls, device: torch.device) -> str | None:
        return hardware.kitchen_narrow_product(cls.bits, device)

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        rotation = fitting_rotation(weight.shape[1], FAST_ROTATION)
        grid = NarrowGrid.for_weight(self.bits, weight, rotation)

        def solve(rows: Tensor) -> Packed:
            rows = rotate(rows.float(), rotation)
            scales = row_scales(rows)
            packed = self._encode(search(rows.div_(scales), grid), scales, grid, rotation, dtype)
            # With the codes fixed, least squares gives each row a slightly better scale.
            values = as_int8(packed).codes.float()
            ratios = torch.linalg.vecdot(values, rows) / torch.linalg.vecdot(values, values)
            packed.parts["scale"].mul_(ratios.nan_to_num_(1))
            return packed

        return by_slabs(weight, solve)

    def solve_with(self, solver: Solver, weight: Tensor, dtype: torch.dtype) -> Packed:
        weight, rotation = weight.float(), fitting_rotation(weight.shape[1], FAST_ROTATION)
        grid, scales = NarrowGrid.for_weight(self.bits, weight, rotation), row_scales(rotate(weight, rotation))
        return self._encode(solver(weight / scales, grid, rotation), scales, grid, rotation, dtype)

    def _encode(self, rounded: Rounded, scales: Tensor, grid: NarrowGrid, rotation: int, dtype: torch.dtype) -> Packed:
        parts = {"scale": scales.flatten(), "group_scale": scale_bytes(rounded.by_row()).to(torch.uint8)}
        if self.bits in CODEBOOK_BITS:
            parts["codebook"] = grid.codebook
        codes, settings = (
            pack_planes(rounded.levels.to(torch.uint8), self.bits),
            {"bits": self.bits, ROTATION: rotation},
        )
        return Packed(NARROW_INT8, shape_of(rounded.levels), dtype, codes, parts, settings)

    def weight_bytes(self, rows: int, columns: int) -> int:
        codebook = 4 << self.bits if self.bits in CODEBOOK_BITS else 0
        return (
            rows * (columns * self.bits // 8 + columns // GROUP_SIZE + 4) + codebook + self.column_scale_bytes(columns)
        )

    def drawback(self, columns: int) -> str:
        if columns % FAST_ROTATION == 0:
            return ""
        return (
            f"a width that is not a multiple of {FAST_ROTATION} forces a rotation of size "
            f"{fitting_rotation(columns, FAST_ROTATION)}, which loses the fast kernel for W3A8 to W6A8 on a GPU. "
            "If speed matters more than size, use comfy_kitchen_int8_w8a8 for such layers"
        )


@method("comfy_kitchen_int3_w3a8", BACKEND, "rotated 3-bit weights on the int8 product; calibrate it", 3.5)
@dataclass(frozen=True)
class W3a8(Rung):
    bits = 3


@method("comfy_kitchen_int4_w4a8", BACKEND, "rotated 4-bit weights on the int8 product", 4.5)
@dataclass(frozen=True)
class W4a8(Rung):
    bits = 4


@method("comfy_kitchen_int5_w5a8", BACKEND, "rotated 5-bit weights on the int8 product", 5.5)
@dataclass(frozen=True)
class W5a8(Rung):
    bits = 5


@method("comfy_kitchen_int6_w6a8", BACKEND, "rotated 6-bit weights on the int8 product", 6.5)
@dataclass(frozen=True)
class W6a8(Rung):
    bits = 6
