"""The float type that a patcher's source file has, which ComfyUI may have widened."""

import contextlib
from collections import Counter

import torch

from quant_core.errors import QuantError
from quant_core.sources import open_source

from ..runtime.origin import Origin

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_FP8 = torch.float8_e4m3fn


def source_dtype(origin: Origin) -> torch.dtype | None:
    """bfloat16 or float16, if most of the float values in its files are. Both hold fp8, so that counts for them."""
    if origin.dtype:
        return origin.dtype
    counts: Counter[torch.dtype] = Counter()
    for path in origin.paths:
        with contextlib.suppress(QuantError):  # It may have been deleted since.
            for key, tensor in open_source(path, headers_only=True).tensors.items():
                is_fp8 = tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1
                counts[_FP8 if is_fp8 else tensor.dtype] += tensor.numel() * ("scale" not in key)
    counts[max(_FLOATS[1:], key=lambda dtype: counts[dtype])] += counts[_FP8]
    commonest = max(_FLOATS, key=lambda dtype: counts[dtype])
    return None if commonest == torch.float32 else commonest
