"""Triton programs that dequantize a packed weight. This package imports Triton, so it is imported at first use.

Each program computes in float32 and rounds once, as the layout's torch decoder does, so both give the same bits.
"""

import torch
from torch import Tensor

from ...layouts.affine import AFFINE
from ...layouts.gguf import GGUF
from ...layouts.integer import GROUPED_INT4
from ...layouts.microscaled import MXFP4
from ...packed import Packed
from . import gguf, grouped, mxfp4
from .launch import Launch

_PLANS = {GGUF: gguf.plan, AFFINE: grouped.plan_affine, GROUPED_INT4: grouped.plan_int4, MXFP4: mxfp4.plan}


def plan(weight: Packed, output: Tensor) -> Launch:
    """Return the launch that would fill `output`. It depends on shapes and settings, never on a tensor's values."""
    return _PLANS[weight.layout](weight, output)


def decode(weight: Packed, dtype: torch.dtype) -> Tensor:
    output = torch.empty(weight.shape, dtype=dtype, device=weight.codes.device)
    launch = plan(weight, output)
    with torch.cuda.device_of(output):  # Triton launches on the current device, wherever the tensors are.
        launch.program[(launch.instances,)](*launch.arguments)
    return output
