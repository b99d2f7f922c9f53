"""Symmetric integers."""

from dataclasses import replace

import torch
from torch import Tensor

from ..packed import Packed
from .base import Layout, register_layout
from .codes import fp8_to_float, nibbles_to_float, scale_groups, unpack_int4
from .rotation import rotate


def _int8(weight: Packed) -> Tensor:
    """Codes int8 [O, I]; `scale` scalar or [O, 1]; the setting `group` is the rotation's, or 0."""
    return rotate(weight.codes.float().mul_(weight.parts["scale"]), weight.settings["group"])


def _rotated_int4(weight: Packed) -> Tensor:
    """Codes [O, I/2], two's complement, low half first; `scale` [O]."""
    values = unpack_int4(weight.codes).float().mul_(weight.parts["scale"].reshape(-1, 1))
    return rotate(values, weight.settings["group"])


def _grouped_int4(weight: Packed) -> Tensor:
    """Codes as above; `scale` [O, groups]."""
    return scale_groups(unpack_int4(weight.codes).float(), weight.parts["scale"])


def as_int8(weight: Packed) -> Packed:
    """Expand the `narrow_int8` layout to the int8 weight that it stands for.

    A row holds the low 4 bits of its codes, low half first; at 6 bits the top 2 follow, four to a byte. A code is
    an index into `codebook`, or else an integer offset by half its range. Times its `group_scale` (e4m3 or
    float32), it rounds to an int8 value. `scale` [O] and the rotation are then as for int8.
    """
    data, parts, columns = weight.codes.view(torch.uint8), weight.parts, weight.shape[1]
    bits = weight.settings["bits"]
    levels = parts["codebook"] if "codebook" in parts else torch.arange(16.0, device=data.device) - (1 << bits - 1)
    values = nibbles_to_float(data[:, : columns // 2], levels.float(), high_first=False)
    if bits == 6:
        top = data[:, columns // 2 :]
        values += torch.stack([top >> shift & 3 for shift in (0, 2, 4, 6)], dim=-1).flatten(1) << 4
    scales = parts["group_scale"]
    values = scale_groups(values, fp8_to_float(scales, "e4m3") if scales.dtype == torch.uint8 else scales)
    codes = values.round_().clamp_(-127, 127).to(torch.int8)
    return replace(weight, layout=INT8, codes=codes, parts={"scale": parts["scale"].reshape(-1, 1)})


def _group_scales(weight: Packed) -> list[Tensor]:
    scales = weight.parts["group_scale"]
    return [fp8_to_float(scales, "e4m3")] if scales.dtype == torch.uint8 else []


INT8 = register_layout(Layout("int8", _int8, by_row=True))
ROTATED_INT4 = register_layout(Layout("rotated_int4", _rotated_int4, by_row=True))
GROUPED_INT4 = register_layout(Layout("grouped_int4", _grouped_int4, by_row=True))
NARROW_INT8 = register_layout(
    Layout("narrow_int8", lambda weight: _int8(as_int8(weight)), byte_scales=_group_scales, label="W{bits}A8")
)
