"""fp8 with one scale."""

import torch
from torch import Tensor

from ..packed import Packed
from .base import Layout, register_layout
from .codes import fp8_to_float

DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def _fp8(weight: Packed) -> Tensor:
    """Codes [O, I] of the setting `kind`; `scale` scalar or [O, 1]; an optional `input_scale` serves the kernel."""
    return fp8_to_float(weight.codes, weight.settings["kind"]).mul_(weight.parts["scale"])


FP8 = register_layout(Layout("fp8", _fp8, by_row=True))
