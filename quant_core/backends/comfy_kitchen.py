"""The methods of comfy-kitchen, whose files open in ComfyUI without this pack."""

from dataclasses import dataclass

import comfy_kitchen as ck
import torch
from comfy_kitchen.tensor import TensorCoreConvRotW4A4Layout, TensorWiseINT8Layout
from torch import Tensor

from ..errors import QuantError
from ..kernels import hardware
from ..layouts import ROTATION
from ..layouts.codes import pack_nibbles, swizzle, swizzled_bytes
from ..layouts.float8 import FP8
from ..layouts.integer import INT8, ROTATED_INT4
from ..layouts.microscaled import MXFP8, NVFP4
from ..layouts.rotation import fitting_rotation
from ..packed import Packed, shape_of
from ..registry import register_quant_backend
from ..solvers.by_slabs import by_slabs
from ..solvers.grids import Integers, Microscaled, Nvfp4Grid, Rounded
from ..solvers.scale_search import Solver
from .base import option
from .packed import GridMethod, Method, PackedBackend, balance_option, float_activations_option, method, search_option

BACKEND = "comfy_kitchen"
_ROTATION_HELP = (
    "The block size of the Hadamard rotation, which spreads out outliers. A layer whose width is not a multiple of "
    "it gets the next smaller size that fits."
)


@register_quant_backend(BACKEND)
class ComfyKitchenBackend(PackedBackend):
    priority = 10


def _scale(weight: Tensor, largest_code: float) -> Tensor:
    """Return the absmax scale. It is clamped, because a scale of 0 turns an all-zero weight into NaN."""
    return (weight.abs().amax().float() / largest_code).clamp(min=1e-30)


@method("comfy_kitchen_int8_w8a8", BACKEND, "rotated int8 weights and activations", 8)
@dataclass(frozen=True)
class Int8(Method):
    fast_on = staticmethod(hardware.kitchen_integer_product)
    takes_calibration = True

    per_channel: bool = option(True, "Use one scale for each output channel instead of one per layer. More accurate.")
    convrot: bool = option(
        True, "Apply a Hadamard rotation, which spreads out outliers and lowers the error. Needs per_channel."
    )
    convrot_groupsize: int = option(256, _ROTATION_HELP, (16, 64, 256, 1024))
    float_activations: bool = float_activations_option()
    balance_columns: bool = balance_option()

    def __post_init__(self) -> None:
        if self.convrot and not self.per_channel:
            raise QuantError(f"{self.name}: convrot needs per_channel. Turn per_channel on, or convrot off.")

    def multiples(self) -> tuple[int, int]:
        return (1, 16 if self.convrot else 1)

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        rotation = fitting_rotation(weight.shape[1], self.convrot_groupsize) if self.convrot else 0

        def solve(rows: Tensor) -> Packed:
            codes, params = TensorWiseINT8Layout.quantize(
                rows.float(), per_channel=self.per_channel, convrot=bool(rotation), convrot_groupsize=rotation or 256
            )
            return Packed(INT8, shape_of(rows), dtype, codes, {"scale": params.scale}, {ROTATION: rotation})

        return by_slabs(weight, solve) if self.per_channel else solve(weight)

    def solve_with(self, solver: Solver, weight: Tensor, dtype: torch.dtype) -> Packed:
        rotation = fitting_rotation(weight.shape[1], self.convrot_groupsize) if self.convrot else 0
        if self.per_channel:
            rounded = solver(weight, Integers(weight.shape[1], -127, 127), rotation=rotation)
            scale = rounded.by_row()
        else:
            scale = _scale(weight, 127)
            rounded = solver(weight, Integers(weight.shape[1], -127, 127), qparams=scale.expand(1, len(weight)))
        return Packed(
            INT8, shape_of(weight), dtype, rounded.levels.to(torch.int8), {"scale": scale}, {ROTATION: rotation}
        )

    def weight_bytes(self, rows: int, columns: int) -> int:
        return rows * columns + 4 * (rows if self.per_channel else 1) + self.column_scale_bytes(columns)


@method("comfy_kitchen_fp8_w8a8", BACKEND, "fp8 with one scale; fast from the RTX 40 series", 8)
@dataclass(frozen=True)
class Fp8(Method):
    is_fp8 = True
    fast_on = staticmethod(hardware.fp8_product)

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        scale = _scale(weight, 448)
        codes = ck.quantize_per_tensor_fp8(weight.float(), scale, torch.float8_e4m3fn)
        return Packed(FP8, shape_of(weight), dtype, codes.view(torch.uint8), {"scale": scale}, {"kind": "e4m3"})

    def weight_bytes(self, rows: int, columns: int) -> int:
        return rows * columns + 4


@method("comfy_kitchen_mxfp8", BACKEND, "fp8 with a scale per 32; fast from the RTX 50 series", 8.25)
@dataclass(frozen=True)
class Mxfp8(Method):
    is_fp8 = True
    fast_on = staticmethod(hardware.kitchen_mxfp8_product)
    sides = (32, 32)

    scale_search: bool = search_option()

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        codes, blocks = ck.quantize_mxfp8(weight)
        return Packed(
            MXFP8, shape_of(weight), dtype, codes.view(torch.uint8), {"block_scale": blocks.view(torch.uint8)}
        )

    def solve_with(self, solver: Solver, weight: Tensor, dtype: torch.dtype) -> Packed:
        grid = Microscaled(32, bits=8)
        codes, blocks = grid.encode(solver(weight, grid))
        return Packed(MXFP8, shape_of(weight), dtype, codes, {"block_scale": swizzle(blocks)})

    def weight_bytes(self, rows: int, columns: int) -> int:
        return rows * columns + swizzled_bytes(rows, columns // 32)


@dataclass(frozen=True)
class Nvfp4Method(Method):
    """The base of the methods that store ComfyUI's NVFP4 layout."""

    layout = NVFP4
    fast_on = staticmethod(hardware.kitchen_nvfp4_product)
    sides = (16, 16)
    takes_calibration = True

    def solve_with(self, solver: Solver, weight: Tensor, dtype: torch.dtype) -> Packed:
        grid = Nvfp4Grid.for_weight(weight)
        codes, blocks = grid.encode(solver(weight, grid))
        parts = {"scale": weight.new_tensor(grid.unit, dtype=torch.float32), "block_scale": swizzle(blocks)}
        return Packed(NVFP4, shape_of(weight), dtype, pack_nibbles(codes, high_first=True), parts)

    def weight_bytes(self, rows: int, columns: int) -> int:
        return rows * columns // 2 + swizzled_bytes(rows, columns // 16) + 4


@method("comfy_kitchen_nvfp4", BACKEND, "NVFP4 as ComfyUI rounds it; fast from the RTX 50 series", 4.5)
@dataclass(frozen=True)
class Nvfp4(Nvfp4Method):
    scale_search: bool = search_option()
    float_activations: bool = float_activations_option()

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        scale = _scale(weight, 448 * 6)

        def solve(rows: Tensor) -> Packed:
            codes, blocks = ck.quantize_nvfp4(rows, scale)
            return Packed(
                NVFP4, shape_of(rows), dtype, codes, {"scale": scale, "block_scale": blocks.view(torch.uint8)}
            )

        return by_slabs(weight, solve)


@method("comfy_kitchen_int4_w4a4", BACKEND, "rotated int4 weights and activations; the roughest method", 4)
@dataclass(frozen=True)
class Int4(GridMethod):
    layout = ROTATED_INT4
    fast_on = staticmethod(hardware.kitchen_int4_product)
    sides = (1, 64)

    convrot_groupsize: int = option(256, _ROTATION_HELP, (16, 64, 256))
    scale_search: bool = search_option()

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        rotation = self.rotation(weight.shape[1])

        def solve(rows: Tensor) -> Packed:
            codes, params = TensorCoreConvRotW4A4Layout.quantize(rows.float(), convrot_groupsize=rotation)
            return Packed(ROTATED_INT4, shape_of(rows), dtype, codes, {"scale": params.scale}, {ROTATION: rotation})

        return by_slabs(weight, solve)

    def grid(self, columns: int) -> Integers:
        return Integers(columns, -7, 7)

    def rotation(self, columns: int) -> int:
        return fitting_rotation(columns, self.convrot_groupsize)

    def encode(self, rounded: Rounded, dtype: torch.dtype) -> Packed:
        shape, codes = shape_of(rounded.levels), pack_nibbles(rounded.levels.to(torch.int8), high_first=False)
        parts, settings = {"scale": rounded.by_row().flatten()}, {ROTATION: self.rotation(shape[1])}
        return Packed(ROTATED_INT4, shape, dtype, codes.view(torch.int8), parts, settings)
