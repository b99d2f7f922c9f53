"""Symmetric integer layouts: int8, int4 with a Hadamard rotation, and int4 with a scale for each group."""

from functools import partial

import torch
from torch import Tensor

from ..packed import Packed
from .base import PRE_SCALE, ROTATION, ComfyFormat, Layout, has_pre_scale, register_layout
from .codes import scale_groups, unpack_int4
from .rotation import rotate
from .scales import ScaleSpec


def _int8(weight: Packed) -> Tensor:
    """Codes int8 [O, I]; `scale` scalar or [O, 1]."""
    return rotate(weight.codes.float().mul_(weight.parts["scale"]), weight.settings[ROTATION])


def _rotated_int4(weight: Packed) -> Tensor:
    """The codes are [O, I/2] in two's complement, low nibble first. `scale` is [O]."""
    values = unpack_int4(weight.codes).float().mul_(weight.parts["scale"].reshape(-1, 1))
    return rotate(values, weight.settings[ROTATION])


def _grouped_int4(weight: Packed) -> Tensor:
    """The codes are [O, I/2] in two's complement, low nibble first. `scale` is [O, groups]."""
    return scale_groups(unpack_int4(weight.codes).float(), weight.parts["scale"])


_format = partial(ComfyFormat, codes=torch.int8, keys={"scale": ("weight_scale", None)}, always_rounds=True)
_INT8_KEYS = {"scale": ("weight_scale", None), PRE_SCALE: ("pre_quant_scale", None)}
_rotated = partial(Layout, by_row=True, is_rotated=True, input_scales=("input_scale",))
INT8 = register_layout(
    _rotated(
        "int8",
        _int8,
        scales=lambda weight: {
            "scale": ScaleSpec.by_row(weight.parts["scale"], weight.shape[0]),
            "input_scale": ScaleSpec(),
        },
        input_factors=(PRE_SCALE,),
        # ComfyUI applies `pre_quant_scale` only to NVFP4, and ignores it here.
        comfy_formats=(_format("int8_tensorwise", "TensorWiseINT8Layout", keys=_INT8_KEYS, is_misread=has_pre_scale),),
    )
)
ROTATED_INT4 = register_layout(
    _rotated(
        "rotated_int4",
        _rotated_int4,
        scales=lambda weight: {"scale": ScaleSpec(weight.shape[:1]), "input_scale": ScaleSpec()},
        comfy_formats=(_format("convrot_w4a4", "TensorCoreConvRotW4A4Layout"),),
        changes_stock_width=True,
    )
)
GROUPED_INT4 = register_layout(Layout("grouped_int4", _grouped_int4, by_row=True))
