"""A whole new format in one file: ternary weights, one to a byte, with a scale for each 32."""

from dataclasses import dataclass

import torch

from quant_core import register_quant_backend
from quant_core.backends import GridMethod, PackedBackend
from quant_core.backends.packed import method
from quant_core.layouts import Layout, register_layout
from quant_core.packed import Packed, shape_of
from quant_core.solvers.grids import Integers


def decode(weight):
    return weight.codes.float() * weight.parts["scale"].float().repeat_interleave(weight.settings["group"], 1)


TERNARY = register_layout(Layout("ternary", decode, by_row=True))


@register_quant_backend("toy")
class ToyBackend(PackedBackend):
    pass


@method("toy_ternary", "toy", "three levels", 8.5)
@dataclass(frozen=True)
class Ternary(GridMethod):
    sides = (1, 32)

    def grid(self, columns):
        return Integers(32, -1, 1, torch.float16)

    def encode(self, rounded, dtype):
        codes, parts = rounded.levels.to(torch.int8), {"scale": rounded.by_row().half()}
        return Packed(TERNARY, shape_of(codes), dtype, codes, parts, {"group": 32})
