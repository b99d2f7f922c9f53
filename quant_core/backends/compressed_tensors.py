"""The methods of compressed-tensors. They choose min-max scales as that library does, but do not import it."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..kernels import hardware
from ..layouts.affine import AFFINE, BLOCK_FP8, pack_bits
from ..layouts.codes import round_up
from ..packed import Packed, shape_of
from ..registry import register_quant_backend
from ..solvers.given_scales import round_blocks
from ..solvers.grids import Float8Grid, Integers, ShiftedIntegers
from ..solvers.scale_search import Solver, search_qparams
from .base import option
from .packed import Method, PackedBackend, method, search_option

BACKEND = "compressed_tensors"


@register_quant_backend(BACKEND)
class CompressedTensorsBackend(PackedBackend):
    priority = 50

    def weight_bytes(self, shape: tuple[int, int], dtype: torch.dtype) -> int:
        assert isinstance(self.config, BlockMethod)
        scale_size = dtype.itemsize if dtype.itemsize in (2, 4) else 2 if dtype.itemsize == 1 else 4
        return self.config.weight_bytes(*shape) + scale_size * self.config.blocks(*shape)


@dataclass(frozen=True)
class BlockMethod(Method):
    """A method with a scale per block.

    Scales have the model's dtype, so the backend adds their size to `weight_bytes`.
    """

    fast_on = staticmethod(hardware.nowhere)

    def block(self, rows: int, columns: int) -> list[int]:
        raise NotImplementedError

    def blocks(self, rows: int, columns: int) -> int:
        height, width = self.block(rows, columns)
        return math.ceil(rows / height) * math.ceil(columns / width)

    def tiles(self, weight: Tensor) -> Tensor:
        """Reshape the weight to [blocks down, height, blocks across, width], padded with zeros."""
        height, width = self.block(*weight.shape)
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % width, 0, -weight.shape[0] % height))
        return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))

    def extremes(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return each block's minimum and maximum, extended to include zero."""
        blocks = self.tiles(weight)
        return blocks.amin((1, 3)).clamp_(max=0), blocks.amax((1, 3)).clamp_(min=0)

    def rounded(self, weight: Tensor, layout: str, parts: dict[str, Tensor], **settings: Any) -> Packed:
        settings["block"] = self.block(*weight.shape)
        packed = Packed(layout, shape_of(weight), parts["scale"].dtype, weight, parts, settings)
        # Divide in float32. Dividing in bfloat16, as the library does, can miss the nearest int8 code.
        return replace(packed, codes=round_blocks(weight.float(), packed))


def _scale(span: Tensor, steps: float, dtype: torch.dtype) -> Tensor:
    scale = (span.float() / steps).to(dtype)
    return torch.where(scale == 0, torch.finfo(dtype).tiny, scale)


@method("compressed_tensors_int4", BACKEND, "int4 weights in groups, float activations", 4.1)
@dataclass(frozen=True)
class Int4(BlockMethod):
    bits: ClassVar[int] = 4
    takes_calibration = True

    group_size: int = option(
        128,
        "How many weights share one scale. Smaller is more accurate, but takes more memory. -1 is a whole row.",
        (16, 32, 64, 128, 256, -1),
    )
    symmetric: bool = option(True, "Turn off to add a zero point to each group: more accurate, and slightly larger.")
    scale_search: bool = search_option()

    def multiples(self) -> tuple[int, int]:
        return (1, max(1, self.group_size))

    def block(self, rows: int, columns: int) -> list[int]:
        return [1, columns if self.group_size < 0 else self.group_size]

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        (low, high), half = self.extremes(weight), 1 << self.bits - 1
        if self.symmetric:
            parts = {"scale": _scale(torch.maximum(-low, high), half - 0.5, dtype)}
        else:
            scale = _scale(high.float() - low, 2 * half - 1, dtype)
            parts = {
                "scale": scale,
                "zero": (-half - low.float() / scale).clamp_(-half, half - 1).round_().to(torch.int8),
            }
        return self.rounded(weight, AFFINE, parts, bits=self.bits)

    def solve_with(self, solver: Solver, weight: Tensor, dtype: torch.dtype) -> Packed:
        block, half = self.block(*weight.shape), 1 << self.bits - 1
        rounded = solver(weight, (Integers if self.symmetric else ShiftedIntegers)(block[1], -half, half - 1, dtype))
        parts = {"scale": rounded.by_row().to(dtype)}
        if not self.symmetric:
            parts["zero"] = (rounded.by_row(1) / -rounded.by_row()).round_().to(torch.int8)
        codes = pack_bits(rounded.levels, self.bits)
        return Packed(AFFINE, shape_of(weight), dtype, codes, parts, {"bits": self.bits, "block": block})

    def weight_bytes(self, rows: int, columns: int) -> int:
        return rows * round_up(columns * self.bits, 32) // 8 + (0 if self.symmetric else self.blocks(rows, columns))


@method("compressed_tensors_int8", BACKEND, "int8 weights in groups, float activations", 8.1)
@dataclass(frozen=True)
class Int8(Int4):
    bits = 8


@method("compressed_tensors_fp8", BACKEND, "fp8 weights, float activations", 8)
@dataclass(frozen=True)
class Fp8(BlockMethod):
    is_fp8 = True

    strategy: str = option(
        "channel",
        "What shares one scale: the whole layer (tensor), each row (channel), or each 128 x 128 block (block).",
        ("tensor", "channel", "block"),
    )
    scale_search: bool = search_option()

    def block(self, rows: int, columns: int) -> list[int]:
        sides = {"tensor": (rows, columns), "channel": (1, columns), "block": (128, 128)}[self.strategy]
        return [min(sides[0], rows), min(sides[1], columns)]

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        low, high = self.extremes(weight)
        return self.rounded(weight, BLOCK_FP8, {"scale": _scale(torch.maximum(-low, high), 448, dtype)}, kind="e4m3")

    def solve_with(self, solver: Solver, weight: Tensor, dtype: torch.dtype) -> Packed:
        """Always use scale search, because blocks may span rows here, which GPTQ does not support."""
        tiles = self.tiles(weight).transpose(1, 2)
        scale = search_qparams(tiles, Float8Grid(tiles[0, 0].numel(), dtype=dtype)).view(tiles.shape[:2])
        return self.rounded(weight, BLOCK_FP8, {"scale": scale.to(dtype)}, kind="e4m3")

    def weight_bytes(self, rows: int, columns: int) -> int:
        return rows * columns
