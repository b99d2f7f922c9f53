"""The fallback that works on every device: dequantize the weight, then multiply in float."""

from dataclasses import replace

import torch
from torch import Tensor

from ..layouts import ROTATION, decode, rotation_of
from ..layouts.rotation import rotate
from ..layouts.slabs import TILE, slabs
from ..packed import Packed

_SLAB_VALUES = 1 << 21
"""A slab of this many weights stays in a CPU's cache, and the next slab reuses its memory."""
_DECODING_BYTES = 24
"""The most bytes that a decoder's temporaries take for each weight of a slab."""


def is_large(weight: Packed) -> bool:
    return weight.shape[0] * weight.shape[1] > _SLAB_VALUES


def in_slabs(weight: Packed, device: torch.device) -> bool:
    """Return whether to dequantize in slabs. On a CPU, filling fresh memory costs three times the dequantizing."""
    return device.type == "cpu" and is_large(weight)


def spare_bytes(x: Tensor, weight: Packed) -> int:
    """Return the VRAM that a kernel may use besides its output: one float weight plus a quarter of the output."""
    return x.element_size() * weight.shape[0] * (weight.shape[1] + len(x) // 4)


def slab_rows(weight: Packed) -> int:
    return max(2, _SLAB_VALUES // weight.shape[1] // TILE) * TILE


def decoded_product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    if not is_large(weight):
        return torch.nn.functional.linear(x, decode(weight, x.dtype), bias)
    gpu_slab_rows = max(1, spare_bytes(x, weight) // (_DECODING_BYTES * weight.shape[1] * TILE)) * TILE
    if x.is_cpu and rotation_of(weight) and len(x) < weight.shape[0] and x.dtype == torch.float32:
        # Rotating the input gives the same result as rotating the weight, and the input is smaller.
        x = rotate(x, weight.settings[ROTATION])
        weight = replace(weight, settings={**weight.settings, ROTATION: 0})
    output, start = x.new_empty(len(x), weight.shape[0]), 0
    for slab in slabs(weight, slab_rows(weight) if x.is_cpu else gpu_slab_rows):
        rows = slice(start, start := start + slab.shape[0])
        if bias is None:
            torch.mm(x, decode(slab, x.dtype).t(), out=output[:, rows])
        else:
            torch.addmm(bias[rows], x, decode(slab, x.dtype).t(), out=output[:, rows])
    return output
