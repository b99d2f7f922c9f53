"""Finds the float dtype of a patcher's source files, which ComfyUI may have converted to float32 on loading."""

import contextlib
from collections import Counter

import torch

from quant_core.errors import QuantError
from quant_core.sources import open_source

from ..runtime.origin import Origin

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_FP8 = torch.float8_e4m3fn


def source_dtype(origin: Origin) -> torch.dtype | None:
    """Return bfloat16 or float16 if it is the commonest float dtype in the files, and None if float32 is.

    Both 16-bit dtypes hold fp8 exactly, so fp8 values count towards the commoner of the two.
    """
    if origin.dtype:
        return origin.dtype
    counts: Counter[torch.dtype] = Counter()
    for path in origin.paths:
        with contextlib.suppress(QuantError):  # It may have been deleted since.
            for key, tensor in open_source(path, headers_only=True).tensors.items():
                if "scale" not in key:
                    is_fp8 = tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1
                    counts[_FP8 if is_fp8 else tensor.dtype] += tensor.numel()
    counts[max(_FLOATS[1:], key=lambda dtype: counts[dtype])] += counts[_FP8]
    commonest = max(_FLOATS, key=lambda dtype: counts[dtype])
    return None if commonest == torch.float32 else commonest
