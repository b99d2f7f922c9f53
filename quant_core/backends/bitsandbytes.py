"""The methods of bitsandbytes: NF4, FP4 and LLM.int8."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..kernels import hardware
from ..layouts.bitsandbytes import BLOCK_SIZES, BNB_4BIT, BNB_INT8
from ..layouts.codes import pack_nibbles
from ..packed import Packed, shape_of
from ..registry import register_quant_backend
from ..solvers.by_slabs import slab_values
from ..solvers.grids import CodebookGrid, Integers, Rounded
from ..solvers.scale_search import Solver, search_qparams
from ..support.libraries import require
from .base import option
from .packed import GridMethod, Method, PackedBackend, method, search_option

BACKEND = "bitsandbytes"


@register_quant_backend(BACKEND)
class BitsAndBytesBackend(PackedBackend):
    library = "bitsandbytes"
    priority = 30


@method("bitsandbytes_nf4", BACKEND, "NF4 weights, float activations", 4.1)
@dataclass(frozen=True)
class Nf4(Method):
    fast_on = staticmethod(hardware.nowhere)
    quant_type: ClassVar[str] = "nf4"
    takes_calibration = True

    blocksize: int = option(
        64, "How many weights share one scale. Smaller is more accurate, but takes more memory.", BLOCK_SIZES
    )
    compress_statistics: bool = option(
        True, "Store the scales in 8 bits (double quantization). Saves about 0.4 bits per weight at blocksize 64."
    )
    scale_search: bool = search_option()

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        library = require("bitsandbytes.functional")
        # Blocks span rows, so the flattened weight is split, at a multiple of every block size.
        pieces = [
            library.quantize_4bit(piece, blocksize=self.blocksize, quant_type=self.quant_type)
            for piece in weight.flatten().split(slab_values(weight))
        ]
        codes, absmax = torch.cat([codes for codes, _ in pieces]), torch.cat([state.absmax for _, state in pieces])
        state = library.QuantState(absmax, code=pieces[0][1].code)
        if self.compress_statistics:
            offset = absmax.mean()
            absmax, nested = library.quantize_blockwise(absmax - offset, blocksize=256)
            state = library.QuantState(absmax, code=state.code, offset=offset, state2=nested)
        return self._packed(codes, state, weight, dtype)

    def solve_with(self, solver: Solver, weight: Tensor, dtype: torch.dtype) -> Packed:
        library = require("bitsandbytes.functional")
        table = library.get_4bit_type(self.quant_type, device=weight.device)
        values, order = table.sort(stable=True)
        grid = CodebookGrid(self.blocksize, values, signed=self.quant_type == "nf4")
        # Double quantization rounds all scales together, so they are fixed before any weight is rounded.
        if self.compress_statistics:
            wanted = search_qparams(weight, grid)[0]
            offset = wanted.mean()
            absmax, nested = library.quantize_blockwise(wanted - offset, blocksize=256)
            rounded = solver(weight, grid, qparams=(library.dequantize_blockwise(absmax, nested) + offset)[None])
        else:
            rounded, offset, nested = solver(weight, grid), None, None
            absmax = rounded.qparams[0].clone()
        indices = order.to(torch.uint8).index_select(0, grid.indices(rounded.levels).flatten())
        codes = pack_nibbles(torch.nn.functional.pad(indices, (0, len(indices) % 2)), high_first=True).unsqueeze(1)
        return self._packed(codes, library.QuantState(absmax, code=table, offset=offset, state2=nested), weight, dtype)

    def _packed(self, codes: Tensor, state: Any, weight: Tensor, dtype: torch.dtype) -> Packed:
        # The tables are cloned because the library shares them between layers.
        parts = {"absmax": state.absmax, "quant_map": state.code.clone()}
        settings = {"quant_type": self.quant_type, "blocksize": self.blocksize}
        if state.nested:
            nested = state.state2
            parts |= {"nested_absmax": nested.absmax, "nested_quant_map": nested.code.clone(), "offset": state.offset}
            settings["nested_blocksize"] = nested.blocksize
        return Packed(BNB_4BIT, shape_of(weight), dtype, codes, parts, settings)

    def weight_bytes(self, rows: int, columns: int) -> int:
        blocks = math.ceil(rows * columns / self.blocksize)
        scales = blocks + 4 * (math.ceil(blocks / 256) + 256 + 1) if self.compress_statistics else 4 * blocks
        return math.ceil(rows * columns / 2) + 4 * 16 + scales


@method("bitsandbytes_fp4", BACKEND, "FP4 weights, float activations", 4.1)
@dataclass(frozen=True)
class Fp4(Nf4):
    quant_type = "fp4"


@method("bitsandbytes_int8", BACKEND, "LLM.int8, with outlying activations kept in float", 8)
@dataclass(frozen=True)
class LlmInt8(GridMethod):
    fast_on = staticmethod(hardware.integer_product)

    threshold: float = option(
        6.0, "Activations this large count as outliers, and are multiplied in float. 0 turns that off."
    )

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        codes, absmax, _ = require("bitsandbytes.functional").int8_vectorwise_quant(weight.clamp(-65504, 65504).half())
        return Packed(BNB_INT8, shape_of(weight), dtype, codes, {"absmax": absmax}, {"threshold": self.threshold})

    def grid(self, columns: int) -> Integers:
        return Integers(columns, -127, 127)

    def encode(self, rounded: Rounded, dtype: torch.dtype) -> Packed:
        codes, parts = rounded.levels.to(torch.int8), {"absmax": rounded.qparams[0] * 127}
        return Packed(BNB_INT8, shape_of(codes), dtype, codes, parts, {"threshold": self.threshold})
