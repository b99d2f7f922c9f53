"""The four-over-six methods, which quantize to NVFP4 and MXFP4."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels import hardware
from ..layouts.codes import pack_nibbles, swizzle
from ..layouts.microscaled import MXFP4, NVFP4
from ..packed import Packed, shape_of
from ..registry import register_quant_backend
from ..solvers.four_over_six import MX_SCALE_RULES, SCALE_RULES, solve_mxfp4, solve_nvfp4
from ..solvers.grids import Microscaled, Rounded
from .base import option
from .comfy_kitchen import Nvfp4Method
from .packed import GridMethod, PackedBackend, float_activations_option, method, search_option

BACKEND = "fouroversix"


@register_quant_backend(BACKEND)
class FourOverSixBackend(PackedBackend):
    priority = 20


@method("fouroversix_nvfp4", BACKEND, "NVFP4 with less error; fast from the RTX 50 series", 4.5)
@dataclass(frozen=True)
class FourOverSixNvfp4(Nvfp4Method):
    scale_rule: str = option(
        "mse",
        "Whether each block's largest weight is scaled to 4 or to 6. mse, mae and abs_max pick whichever has less "
        "error by that measure. static_4 and static_6 always use that value.",
        SCALE_RULES,
    )
    scale_search: bool = search_option()
    float_activations: bool = float_activations_option()

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        codes, blocks, scale = solve_nvfp4(weight, self.scale_rule)
        parts = {"scale": scale, "block_scale": swizzle(blocks)}
        return Packed(NVFP4, shape_of(weight), dtype, pack_nibbles(codes, high_first=True), parts)


@method("fouroversix_mxfp4", BACKEND, "MXFP4 weights, float activations", 4.25)
@dataclass(frozen=True)
class FourOverSixMxfp4(GridMethod):
    fast_on = staticmethod(hardware.nowhere)
    sides = (1, 32)

    scale_rule: str = option(
        "static_6",
        "Each block is scaled so that its largest weight is at most 6 (static_6) or at most 4 (static_4).",
        MX_SCALE_RULES,
    )
    scale_search: bool = search_option()

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        codes, blocks = solve_mxfp4(weight, self.scale_rule)
        return Packed(MXFP4, shape_of(weight), dtype, pack_nibbles(codes, high_first=False), {"block_scale": blocks})

    def grid(self, columns: int) -> Microscaled:
        return Microscaled(32)

    def encode(self, rounded: Rounded, dtype: torch.dtype) -> Packed:
        codes, blocks = Microscaled(32).encode(rounded)
        return Packed(MXFP4, shape_of(codes), dtype, pack_nibbles(codes, high_first=False), {"block_scale": blocks})
