"""Small floats with a scale for every 16 or 32 of them."""

from functools import partial

import torch
from torch import Tensor

from ..errors import Unreadable
from ..packed import Packed
from .base import Axis, ComfyFormat, Layout, register_layout
from .codes import e2m1_to_float, fp8_to_float, scale_groups, unswizzle
from .scales import ScaleSpec

_SAMPLED_SCALES = 1 << 16
_TELLING_COUNT = 8
"""So many different bytes are not all whole e4m3 values by chance."""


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


def _were_cast(scales: Tensor, kind: str) -> bool:
    """Whether block scales are values cast to uint8, where their own bytes belong.

    The cast leaves only such whole numbers as the scales' own type holds.
    """
    if kind == "e8m0":  # As bytes, these would all be scales of less than 1e-28.
        return bool(scales.max() <= 32) and set(scales.unique().tolist()) <= {0, 1, 2, 4, 8, 16, 32}
    if scales.max() >= 128:  # As a byte, this would be a negative scale.
        return True
    whole = set(fp8_to_float(torch.arange(127, dtype=torch.uint8, device="cpu"), kind).tolist())
    found = set(scales.flatten()[:: max(1, scales.numel() // _SAMPLED_SCALES)].unique().tolist())
    # True bytes pass for such numbers when they are all small, or all stand for powers of two.
    is_telling = len(found) >= _TELLING_COUNT and any(byte > 32 and byte % 8 for byte in found)
    return is_telling and found <= whole and set(scales.unique().tolist()) <= whole


def _check(kind: str, block_bytes: int, magnitude_bits: int, weight: Packed) -> None:
    """A block's codes take `block_bytes`, and `magnitude_bits` masks out their signs. Zeros may have any scale."""
    scales, codes = weight.parts["block_scale"], weight.codes
    if scales.is_meta or codes.is_meta or not scales.numel():
        return
    scaled_bytes = int(scales.count_nonzero()) * block_bytes
    were_cast = _were_cast(scales, kind)
    if not were_cast and 2 * scaled_bytes >= codes.numel():
        return
    # The cast also turns every scale below 1 into 0, which leaves most codes without one.
    if codes.bitwise_and(magnitude_bits).count_nonzero() > (0 if were_cast else 2 * scaled_bytes):
        raise Unreadable(
            f"its block scales cannot be real {kind} scales, as when a converter has cast their values to uint8",
            "That loses them for every loader, so use another copy of the model, or quantize the float model",
        )


def _tiled(per_byte: int, group: int, kind: str, weight: Packed) -> dict[str, ScaleSpec]:
    rows, width = weight.codes.shape
    blocks = ScaleSpec.swizzled(rows, width * per_byte // group, kind)
    return {"block_scale": blocks, "scale": ScaleSpec(), "input_scale": ScaleSpec()}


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
        check=partial(_check, "e4m3", 8, 0x77),
        input_factors=("pre_scale",),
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
        scales=partial(_tiled, 1, 32, "e8m0"),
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
