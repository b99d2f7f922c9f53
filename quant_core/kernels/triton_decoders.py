"""A kernel that dequantizes in one Triton launch and then multiplies, for layouts with no library GPU kernel."""

import functools
import importlib
import sys

import torch
from torch import Tensor

from ..errors import first_line
from ..layouts.affine import AFFINE
from ..layouts.gguf import GGUF, TRITON_TYPES
from ..layouts.integer import GROUPED_INT4
from ..layouts.microscaled import MXFP4
from ..packed import Packed
from ..support.devices import missing_capability
from .choice import DECODING, Kernel, register_kernel

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


@functools.cache
def triton_fault() -> str | None:
    try:
        importlib.import_module(".triton_programs", __package__)
        # This builds Triton's driver, which fails without a C compiler or Python's headers.
        importlib.import_module("triton.runtime").driver.active.get_current_target()
    except Exception as error:
        package = "triton-windows" if sys.platform == "win32" else "triton"
        return f"Triton (the {package} package), which is missing or broken ({first_line(error)})"
    return None


def missing_triton(device: torch.device) -> str | None:
    # On an older GPU, Triton's compiler may end the process instead of raising an error.
    card = None if torch.version.hip else missing_capability(device, (7, 5))
    return card or triton_fault()


def _applies(weight: Packed, device: torch.device) -> bool:
    if device.type != "cuda":  # ROCm's devices have this type too.
        return False
    if weight.layout == AFFINE and weight.settings["bits"] not in (4, 8):
        return False
    if weight.layout == GGUF:
        return weight.settings["type"] in TRITON_TYPES
    return weight.layout == MXFP4 or weight.parts["scale"].dtype in _FLOATS


def _product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    from .triton_programs import decode

    return torch.nn.functional.linear(x, decode(weight, x.dtype), bias)


TRITON_DECODE = Kernel("Triton decode, then multiply", _product, _applies, missing_triton, priority=DECODING)

for _layout in (GGUF, AFFINE, GROUPED_INT4, MXFP4):
    register_kernel(_layout, TRITON_DECODE)
