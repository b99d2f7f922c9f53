"""The product that needs no kernel: decode, then multiply."""

from dataclasses import replace

import torch
from torch import Tensor

from ..layouts import ROTATION, decode, rotation_of
from ..layouts.rotation import rotate
from ..layouts.slabs import TILE, slabs
from ..packed import Packed

_SLAB_VALUES = 1 << 21
"""A slab this large stays in a CPU's cache, and its memory is used again for the next."""
_DECODING_BYTES = 24
"""For each weight of a slab, the most that a decoder's temporaries take."""


def is_large(weight: Packed) -> bool:
    return weight.shape[0] * weight.shape[1] > _SLAB_VALUES


def in_slabs(weight: Packed, device: torch.device) -> bool:
    """Writing a whole float weight to fresh memory costs a CPU three times as much as decoding it."""
    return device.type == "cpu" and is_large(weight)


def spare_bytes(x: Tensor, weight: Packed) -> int:
    """What a product may take on a GPU besides its output: one decoded weight, and a quarter of that output."""
    return x.element_size() * weight.shape[0] * (weight.shape[1] + len(x) // 4)


def slab_rows(weight: Packed) -> int:
    return max(2, _SLAB_VALUES // weight.shape[1] // TILE) * TILE


def decoded_product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    if not is_large(weight):
        return torch.nn.functional.linear(x, decode(weight, x.dtype), bias)
    on_gpu = max(1, spare_bytes(x, weight) // (_DECODING_BYTES * weight.shape[1] * TILE)) * TILE
    if x.is_cpu and rotation_of(weight) and len(x) < weight.shape[0] and x.dtype == torch.float32:
        x = rotate(x, weight.settings[ROTATION])  # The same product, for the smaller rotation.
        weight = replace(weight, settings={**weight.settings, ROTATION: 0})
    output, start = x.new_empty(len(x), weight.shape[0]), 0
    for slab in slabs(weight, slab_rows(weight) if x.is_cpu else on_gpu):
        rows = slice(start, start := start + slab.shape[0])
        if bias is None:
            torch.mm(x, decode(slab, x.dtype).t(), out=output[:, rows])
        else:
            torch.addmm(bias[rows], x, decode(slab, x.dtype).t(), out=output[:, rows])
    return output
