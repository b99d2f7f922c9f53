"""Small floats with a scale for every 16 or 32 of them."""

from functools import partial

import torch
from torch import Tensor

from ..packed import Packed
from .base import Axis, ComfyFormat, Layout, register_layout
from .codes import e2m1_to_float, fp8_to_float, scale_groups, unswizzle
from .scales import Scale


def _nvfp4(weight: Packed) -> Tensor:
    """E2M1 codes, high half first; `block_scale` e4m3 per 16, swizzled; `scale` scalar.

    An optional `pre_scale` [I] multiplies the layer's input, and so counts as part of the matrix.
    """
    values = e2m1_to_float(weight.codes, high_first=True)
    blocks = unswizzle(weight.parts["block_scale"], values.shape[0], values.shape[1] // 16)
    values = scale_groups(values, fp8_to_float(blocks, "e4m3").mul_(weight.parts["scale"]))
    if "pre_scale" in weight.parts:
        return values[:, : weight.shape[1]] * weight.parts["pre_scale"].float()
    return values


def _mxfp8(weight: Packed) -> Tensor:
    """e4m3 codes; `block_scale` E8M0 per 32, swizzled."""
    values = fp8_to_float(weight.codes, "e4m3")
    blocks = unswizzle(weight.parts["block_scale"], values.shape[0], values.shape[1] // 32)
    return scale_groups(values, fp8_to_float(blocks, "e8m0"))


def _mxfp4(weight: Packed) -> Tensor:
    """E2M1 codes, low half first; `block_scale` E8M0 [O, I/32], in plain order."""
    values = e2m1_to_float(weight.codes, high_first=False)
    return scale_groups(values, fp8_to_float(weight.parts["block_scale"], "e8m0"))


def _scales(kind: str, weight: Packed) -> list[Tensor]:
    return [fp8_to_float(weight.parts["block_scale"], kind)]


def _tiled(per_byte: int, group: int, kind: str, weight: Packed) -> dict[str, Scale]:
    rows, width = weight.codes.shape
    blocks = Scale.swizzled(rows, width * per_byte // group, kind)
    return {"block_scale": blocks, "scale": Scale(), "input_scale": Scale()}


_swizzled = partial(Layout, axis=lambda weight, part: Axis(swizzled=True), input_scales=("input_scale",))
_NVFP4_KEYS = {
    "block_scale": ("weight_scale", torch.float8_e4m3fn),
    "scale": ("weight_scale_2", None),
    "pre_scale": ("pre_quant_scale", None),
}
# The scales stay bytes: the reader that DynamicVRAM uses does not know the E8M0 dtype.
_MXFP8_KEYS = {"block_scale": ("weight_scale", None)}
NVFP4 = register_layout(
    _swizzled(
        "nvfp4",
        _nvfp4,
        padding=16,
        scales=partial(_tiled, 2, 16, "e4m3"),
        byte_scales=partial(_scales, "e4m3"),
        input_factors=("pre_scale",),
        comfy_formats=(ComfyFormat("nvfp4", "TensorCoreNVFP4Layout", torch.uint8, _NVFP4_KEYS),),
        changes_stock_width=True,
        nearest_method="fouroversix_nvfp4",
    )
)
MXFP8 = register_layout(
    _swizzled(
        "mxfp8",
        _mxfp8,
        padding=32,
        scales=partial(_tiled, 1, 32, "e8m0"),
        byte_scales=partial(_scales, "e8m0"),
        comfy_formats=(ComfyFormat("mxfp8", "TensorCoreMXFP8Layout", torch.float8_e4m3fn, _MXFP8_KEYS),),
        nearest_method="comfy_kitchen_mxfp8",
    )
)
MXFP4 = register_layout(
    Layout(
        "mxfp4",
        _mxfp4,
        by_row=True,
        byte_scales=partial(_scales, "e8m0"),
        nearest_method="fouroversix_mxfp4",
        scales=lambda weight: {"block_scale": Scale((len(weight.codes), weight.codes.shape[1] // 16), "e8m0")},
    )
)
