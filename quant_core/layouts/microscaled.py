"""The microscaling layouts NVFP4, MXFP8 and MXFP4: small floats with one scale for each block of 16 or 32."""

from functools import partial

import torch
from torch import Tensor

from ..errors import Unreadable
from ..packed import Packed
from .base import PRE_SCALE, Axis, ComfyFormat, Layout, register_layout
from .codes import e2m1_to_float, fp8_to_float, scale_groups, unswizzle
from .scales import ScaleSpec

_SAMPLED_SCALES = 1 << 16
_MIN_DISTINCT_BYTES = 8
"""This many distinct scale bytes are unlikely all to be integers that e4m3 can represent, unless they were cast."""


def _nvfp4(weight: Packed) -> Tensor:
    """The codes are E2M1, high nibble first. `block_scale` is swizzled e4m3, one per 16. `scale` is a scalar."""
    values = e2m1_to_float(weight.codes, high_first=True)
    blocks = unswizzle(weight.parts["block_scale"], values.shape[0], values.shape[1] // 16)
    return scale_groups(values, fp8_to_float(blocks, "e4m3").mul_(weight.parts["scale"]))


def _mxfp8(weight: Packed) -> Tensor:
    """The codes are e4m3. `block_scale` is swizzled E8M0, one per 32."""
    values = fp8_to_float(weight.codes, "e4m3")
    blocks = unswizzle(weight.parts["block_scale"], values.shape[0], values.shape[1] // 32)
    return scale_groups(values, fp8_to_float(blocks, "e8m0"))


def _mxfp4(weight: Packed) -> Tensor:
    """The codes are E2M1, low nibble first. `block_scale` is E8M0 [O, I/32] and is not swizzled."""
    values = e2m1_to_float(weight.codes, high_first=False)
    return scale_groups(values, fp8_to_float(weight.parts["block_scale"], "e8m0"))


def _scales(kind: str, weight: Packed) -> list[Tensor]:
    return [fp8_to_float(weight.parts["block_scale"], kind)]


def _were_cast_to_uint8(scales: Tensor, kind: str) -> bool:
    """Return whether a converter cast the block scales' values to uint8, instead of storing their raw bytes.

    Such a cast leaves only integers that the scales' own fp8 format can represent.
    """
    if kind == "e8m0":  # Read as raw bytes, these would all be scales below 1e-28.
        return bool(scales.max() <= 32) and set(scales.unique().tolist()) <= {0, 1, 2, 4, 8, 16, 32}
    if scales.max() >= 128:  # Read as a raw byte, this would be a negative scale.
        return True
    representable = set(fp8_to_float(torch.arange(127, dtype=torch.uint8, device="cpu"), kind).tolist())
    found = set(scales.flatten()[:: max(1, scales.numel() // _SAMPLED_SCALES)].unique().tolist())
    # Real scale bytes look like such integers too if they are all small, or all encode powers of two.
    is_conclusive = len(found) >= _MIN_DISTINCT_BYTES and any(byte > 32 and byte % 8 for byte in found)
    return is_conclusive and found <= representable and set(scales.unique().tolist()) <= representable


def _check(kind: str, block_bytes: int, magnitude_bits: int, weight: Packed) -> None:
    """Refuse block scales that a cast to uint8 has destroyed. A block of zeros may have any scale.

    `block_bytes` is the size of one block's codes, and `magnitude_bits` masks out their sign bits.
    """
    scales, codes = weight.parts["block_scale"], weight.codes
    if scales.is_meta or codes.is_meta or not scales.numel():
        return
    scaled_bytes = int(scales.count_nonzero()) * block_bytes
    were_cast = _were_cast_to_uint8(scales, kind)
    if not were_cast and 2 * scaled_bytes >= codes.numel():
        return
    # The cast also turns every scale below 1 into 0, which leaves most nonzero codes with a scale of 0.
    if codes.bitwise_and(magnitude_bits).count_nonzero() > (0 if were_cast else 2 * scaled_bytes):
        raise Unreadable(
            f"its block scales are not valid {kind} values, as happens when a converter has cast them to uint8",
            "No loader can recover them. Download another copy of the model, or quantize the original model",
        )


def _swizzled_scale_specs(per_byte: int, group: int, kind: str, weight: Packed) -> dict[str, ScaleSpec]:
    rows, width = weight.codes.shape
    blocks = ScaleSpec.swizzled(rows, width * per_byte // group, kind)
    return {"block_scale": blocks, "scale": ScaleSpec(), "input_scale": ScaleSpec()}


_swizzled = partial(Layout, axis=lambda weight, part: Axis(swizzled=True), input_scales=("input_scale",))
_NVFP4_KEYS = {
    "block_scale": ("weight_scale", torch.float8_e4m3fn),
    "scale": ("weight_scale_2", None),
    PRE_SCALE: ("pre_quant_scale", None),
}
# The scales are saved as uint8, because the file reader of ComfyUI's DynamicVRAM does not know the E8M0 dtype.
_MXFP8_KEYS = {"block_scale": ("weight_scale", None)}
NVFP4 = register_layout(
    _swizzled(
        "nvfp4",
        _nvfp4,
        padding=16,
        scales=partial(_swizzled_scale_specs, 2, 16, "e4m3"),
        byte_scales=partial(_scales, "e4m3"),
        check=partial(_check, "e4m3", 8, 0x77),
        input_factors=(PRE_SCALE,),
        comfy_formats=(ComfyFormat("nvfp4", "TensorCoreNVFP4Layout", torch.uint8, _NVFP4_KEYS),),
        changes_stock_width=True,
    )
)
MXFP8 = register_layout(
    _swizzled(
        "mxfp8",
        _mxfp8,
        padding=32,
        is_fp8=lambda weight: True,
        scales=partial(_swizzled_scale_specs, 1, 32, "e8m0"),
        byte_scales=partial(_scales, "e8m0"),
        check=partial(_check, "e8m0", 32, 0x7F),
        comfy_formats=(ComfyFormat("mxfp8", "TensorCoreMXFP8Layout", torch.float8_e4m3fn, _MXFP8_KEYS),),
    )
)
MXFP4 = register_layout(
    Layout(
        "mxfp4",
        _mxfp4,
        by_row=True,
        byte_scales=partial(_scales, "e8m0"),
        check=partial(_check, "e8m0", 16, 0x77),
        scales=lambda weight: {"block_scale": ScaleSpec((len(weight.codes), weight.codes.shape[1] // 16), "e8m0")},
    )
)
