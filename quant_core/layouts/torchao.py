"""The layout that holds any of torchao's tensor classes.

The settings are the JSON that torchao writes for the tensor (`_type` and `_data`), and under `fp8` the fp8 format of
each part that is held as uint8.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..packed import Packed
from .base import Axis, Layout, register_layout
from .codes import e2m1_to_float, fp8_to_float, scale_groups, unpack_int4, unswizzle
from .scales import BYTE_DTYPES, ScaleSpec


def from_parts(
    description: Mapping[str, Any], parts: Mapping[str, Tensor], shape: tuple[int, int], dtype: torch.dtype
) -> Packed:
    fp8 = {name: kind for name, part in parts.items() for kind, stored in BYTE_DTYPES.items() if part.dtype == stored}
    held = {name: parts[name].view(torch.uint8) if name in fp8 else parts[name] for name in sorted(parts)}
    settings = {"_type": description["_type"], "_data": description["_data"], "fp8": dict(sorted(fp8.items()))}
    return Packed(TORCHAO, shape, dtype, held.pop("qdata"), held, settings)


def to_parts(weight: Packed) -> dict[str, Tensor]:
    """Return the weight's tensors under torchao's names and in its dtypes."""
    fp8 = weight.settings["fp8"]
    parts = {"qdata": weight.codes, **weight.parts}
    return {name: part.view(BYTE_DTYPES[fp8[name]]) if name in fp8 else part for name, part in parts.items()}


def rounds_input(weight: Packed) -> bool:
    data = weight.settings["_data"]
    activations = (data.get("activation_dtype") or {}).get("_data", "bfloat16")
    return bool(data.get("act_quant_kwargs") or data.get("activation_quantization")) or activations != "bfloat16"


def _spread(part: Tensor, shape: tuple[int, int]) -> Tensor:
    """Expand a part that has one value per block, so that it broadcasts over the matrix."""
    part = part.float().reshape(1, 1) if part.numel() == 1 else part.float().reshape(part.shape[0], -1)
    for dim in (0, 1):
        if part.shape[dim] not in (1, shape[dim]):
            part = part.repeat_interleave(shape[dim] // part.shape[dim], dim)
    return part


def _integer(weight: Packed) -> Tensor:
    values = weight.codes.float()
    if "zero_point" in weight.parts:
        values -= _spread(weight.parts["zero_point"], weight.shape)
    return values.mul_(_spread(weight.parts["scale"], weight.shape))


def _float8(weight: Packed) -> Tensor:
    values = fp8_to_float(weight.codes, weight.settings["fp8"]["qdata"])
    return values.mul_(_spread(weight.parts["scale"], weight.shape))


def _microscaled(weight: Packed) -> Tensor:
    fp8, data, (rows, columns) = weight.settings["fp8"], weight.settings["_data"], weight.shape
    values = fp8_to_float(weight.codes, fp8["qdata"]) if "qdata" in fp8 else e2m1_to_float(weight.codes, False)
    blocks = weight.parts["scale"]
    if data["is_swizzled_scales"]:
        blocks = unswizzle(blocks, rows, columns // data["block_size"])
    scales = fp8_to_float(blocks.reshape(rows, -1), fp8["scale"])
    if "per_tensor_scale" in weight.parts:
        scales *= weight.parts["per_tensor_scale"]
    return scale_groups(values, scales)


def _int4(weight: Packed) -> Tensor:
    """The codes are two's complement, low nibble first. `scale` and the additive `zero_point` are [groups, O]."""
    scale, zero = (weight.parts[name].t().float().unsqueeze(-1) for name in ("scale", "zero_point"))
    return unpack_int4(weight.codes).float().unflatten(1, (scale.shape[1], -1)).mul_(scale).add_(zero).flatten(1)


DECODERS: dict[str, Callable[[Packed], Tensor]] = {
    "Int8Tensor": _integer,
    "IntxUnpackedToInt8Tensor": _integer,
    "Float8Tensor": _float8,
    "MXTensor": _microscaled,
    "NVFP4Tensor": _microscaled,
    "Int4Tensor": _int4,
}


def _decode(weight: Packed) -> Tensor:
    values = DECODERS[weight.settings["_type"]](weight)
    return values.mul_(weight.parts["act_pre_scale"]) if "act_pre_scale" in weight.parts else values


def _scales(weight: Packed) -> list[Tensor]:
    return [fp8_to_float(weight.parts[name], kind) for name, kind in weight.settings["fp8"].items() if name != "qdata"]


def _needed_scales(weight: Packed) -> dict[str, ScaleSpec]:
    data, (rows, columns) = weight.settings["_data"], weight.shape
    needed = {name: ScaleSpec(part.shape, "float") for name, part in weight.parts.items() if name.endswith("scale")}
    if weight.settings["_type"] in ("MXTensor", "NVFP4Tensor"):
        kind, blocks = "e8m0" if weight.settings["_type"] == "MXTensor" else "e4m3", columns // data["block_size"]
        if weight.settings["fp8"].get("scale") != kind:
            raise ValueError(f"its scale does not hold {kind} values")
        tiles = 32 * -(-rows // 128), 16 * -(-blocks // 4)
        needed["scale"] = ScaleSpec(tiles if data["is_swizzled_scales"] else (rows, blocks), kind)
    return needed


def _axis(weight: Packed, part: str) -> Axis:
    if part == "scale" and weight.settings["_data"].get("is_swizzled_scales"):
        return Axis(swizzled=True)
    if weight.settings["_type"] == "Int4Tensor":
        return Axis(dim=1)
    height, remainder = divmod(weight.shape[0], len(weight.parts[part]))
    return Axis() if remainder else Axis(rows=height)


TORCHAO = register_layout(
    Layout(
        "torchao",
        _decode,
        byte_scales=_scales,
        scales=_needed_scales,
        label="torchao {_type}",
        axis=_axis,
        is_fp8=lambda weight: "qdata" in weight.settings["fp8"],
        shared_parts=("act_quant_zero_point",),
        input_scales=("act_quant_scale", "act_per_tensor_scale"),
        input_factors=("act_pre_scale",),
    )
)
