"""Convert a weight to another layout without requantizing it. At most a global scale is rounded, once.

The setting `full_precision` marks a weight-only layer, whose activations must not be quantized.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..packed import Packed
from .affine import AFFINE, BLOCK_FP8, BLOCK_INT8, pack_bits, unpack_bits
from .base import PRE_SCALE, ROTATION
from .bitsandbytes import BNB_INT8
from .codes import e2m1_to_float, round_up, swizzle, unpack_int4, unswizzle
from .float8 import FP8
from .gguf import GGUF, blocks_of
from .gguf_fields import fields, half_at
from .integer import GROUPED_INT4, INT8
from .microscaled import MXFP4, MXFP8, NVFP4
from .torchao import TORCHAO, rounds_input

DYNAMIC_INT8 = {"num_bits": 8, "type": "int", "strategy": "token", "symmetric": True, "dynamic": True}
"""How the int8 kernels quantize their activations, as a compressed-tensors config describes it."""


def _moved(weight: Packed, layout: str, codes: Tensor, parts: dict[str, Tensor], **settings: Any) -> Packed:
    return Packed(layout, weight.shape, weight.dtype, codes, parts, {k: v for k, v in settings.items() if v})


def _padded(data: Tensor, multiple: int) -> Tensor:
    return torch.nn.functional.pad(data, (0, 0, 0, -len(data) % multiple)) if len(data) % multiple else data


def swap_halves(data: Tensor) -> Tensor:
    # Work in place: a second temporary per layer fragments the heap by over 1 GB on a model of Flux.1's size.
    return (data << 4).bitwise_or_(data >> 4)


def nvfp4(like: Packed, low_first: Tensor, blocks: Tensor, scale: Tensor, weight_only: bool, **extra: Tensor) -> Packed:
    """Build ComfyUI's NVFP4 layout from unpadded codes, low nibble first, and unswizzled block scales."""
    parts = {"scale": scale.float().reshape(()), "block_scale": swizzle(blocks), **extra}
    return _moved(like, NVFP4, _padded(swap_halves(low_first), 16), parts, full_precision=weight_only)


def mxfp8(like: Packed, codes: Tensor, blocks: Tensor, weight_only: bool) -> Packed:
    return _moved(like, MXFP8, _padded(codes, 32), {"block_scale": swizzle(blocks)}, full_precision=weight_only)


def _affine(like: Packed, values: Tensor, bits: int, parts: dict[str, Tensor], activations: Any = None) -> Packed:
    block = [like.shape[0] // parts["scale"].shape[0], like.shape[1] // parts["scale"].shape[1]]
    return _moved(like, AFFINE, pack_bits(values, bits), parts, bits=bits, block=block, activations=activations)


def _matrix(part: Tensor) -> Tensor:
    return part.reshape(len(part), -1) if part.ndim else part.reshape(1, 1)


def _from_torchao(weight: Packed) -> Packed | None:
    kind, data, fp8 = (weight.settings[name] for name in ("_type", "_data", "fp8"))
    parts, (rows, columns), quantizes_input = dict(weight.parts), weight.shape, rounds_input(weight)
    if kind == "Int4Tensor" or "act_pre_scale" in parts:
        return None
    if kind in ("MXTensor", "NVFP4Tensor"):
        count, blocks = columns // data["block_size"], parts["scale"]
        blocks = unswizzle(blocks, rows, count) if data["is_swizzled_scales"] else blocks.reshape(rows, count)
        if kind == "NVFP4Tensor" and data["block_size"] == 16:
            scale = parts.get("per_tensor_scale", blocks.new_ones((), dtype=torch.float32))
            input_scale = parts.get("act_per_tensor_scale")
            static = {} if input_scale is None else {"input_scale": input_scale.float().reshape(())}
            return nvfp4(weight, weight.codes, blocks, scale, not quantizes_input, **static)
        if data["block_size"] != 32 or fp8.get("qdata") == "e5m2":
            return None
        if "qdata" in fp8:
            return mxfp8(weight, weight.codes, blocks, not quantizes_input)
        return _moved(weight, MXFP4, weight.codes, {"block_scale": blocks})
    scale = _matrix(parts["scale"])
    if kind == "Float8Tensor":
        block = [rows // scale.shape[0], columns // scale.shape[1]]
        return _moved(weight, BLOCK_FP8, weight.codes, {"scale": scale}, kind=fp8["qdata"], block=block)
    zero = parts.get("zero_point")
    asymmetric = {"zero": _matrix(zero).to(torch.int8)} if zero is not None and (zero.is_meta or zero.any()) else {}
    bits = 4 if data.get("target_dtype", {}).get("_data") == "int4" else 8
    return _affine(
        weight, weight.codes, bits, {"scale": scale, **asymmetric}, DYNAMIC_INT8 if quantizes_input else None
    )


def to_comfyui(weight: Packed, allow_tradeoffs: bool = False) -> Packed | None:
    """Convert the weight to one of ComfyUI's layouts, or return None. A weight-only layer stays weight-only.

    `allow_tradeoffs` also converts MXFP4, which doubles in size, and LLM.int8, which loses its handling of outliers.
    """
    if weight.layout == TORCHAO:
        plain = _from_torchao(weight)
        return plain if plain is None or plain.layout in (NVFP4, MXFP8) else to_comfyui(plain, allow_tradeoffs)
    parts, settings, columns = weight.parts, weight.settings, weight.shape[1]
    if weight.layout == BLOCK_FP8 and parts["scale"].numel() == 1:
        scales = {name: part.float().reshape(()) for name, part in parts.items() if part.numel() == 1}
        # Without a static input scale, ComfyUI would clip the activations at 448, so they stay in float.
        return _moved(
            weight, FP8, weight.codes, scales, kind=settings["kind"], full_precision="input_scale" not in scales
        )
    if weight.layout == AFFINE and parts["scale"].shape[1] == 1 and "zero" not in parts:
        activations = settings.get("activations") or {}
        if activations.get("type") == "int" and len(parts["scale"]) in (1, weight.shape[0]):
            scale = parts["scale"].float().expand(weight.shape[0], 1)
            return replace(
                _moved(weight, INT8, unpack_bits(weight.codes, settings["bits"], columns), {"scale": scale}),
                settings={ROTATION: 0},
            )
    if allow_tradeoffs and weight.layout == BNB_INT8:
        return replace(
            _moved(weight, INT8, weight.codes, {"scale": parts["absmax"][:, None] / 127}), settings={ROTATION: 0}
        )
    if allow_tradeoffs and weight.layout == MXFP4:
        codes = e2m1_to_float(weight.codes, high_first=False).to(torch.float8_e4m3fn).view(torch.uint8)
        return mxfp8(weight, codes, parts["block_scale"], True)
    return None


def to_compressed_tensors(weight: Packed) -> Packed | None:
    """Convert the weight to a layout that compressed-tensors can store, or return None."""
    if len(weight.shape) != 2 or PRE_SCALE in weight.parts:  # It stores no bank of experts, and no column scales.
        return None
    parts, settings, (rows, columns) = weight.parts, weight.settings, weight.shape
    if weight.layout == TORCHAO:
        return _from_torchao(weight)
    if weight.layout in (AFFINE, BLOCK_FP8, MXFP4, MXFP8, NVFP4):
        whole_blocks = weight.layout in (AFFINE, BLOCK_FP8) or columns == round_up(
            columns, 16 if weight.layout == NVFP4 else 32
        )
        return weight if whole_blocks else None
    if weight.layout == FP8:
        scales = {name: _matrix(part) if name == "scale" else part.reshape(1) for name, part in parts.items()}
        static = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
        if settings.get("full_precision"):
            scales.pop("input_scale", None)
        activations = static if "input_scale" in scales else None
        block = [rows // len(scales["scale"]), columns]
        return _moved(
            weight, BLOCK_FP8, weight.codes, scales, kind=settings["kind"], block=block, activations=activations
        )
    if weight.layout == INT8 and not settings[ROTATION]:
        activations = None if settings.get("full_precision") else DYNAMIC_INT8
        return _affine(weight, weight.codes, 8, {"scale": _matrix(parts["scale"])}, activations)
    if weight.layout == BLOCK_INT8 and not settings[ROTATION]:
        return _moved(weight, AFFINE, pack_bits(weight.codes, 8), dict(parts), bits=8, block=settings["block"])
    if weight.layout == BNB_INT8:
        return _affine(weight, weight.codes, 8, {"scale": parts["absmax"][:, None] / 127})
    if weight.layout == GROUPED_INT4:
        return _affine(weight, unpack_int4(weight.codes), 4, dict(parts), DYNAMIC_INT8 | {"symmetric": False})
    if weight.layout == GGUF and settings["type"] in ("Q8_0", "Q4_0") and columns % 32 == 0:
        blocks, bits = blocks_of(weight), int(settings["type"][1])
        values = blocks[:, 2:].view(torch.int8) if bits == 8 else fields(blocks[:, 2:], 16, 4).view(torch.int8) - 8
        return _affine(weight, values.reshape(rows, columns), bits, {"scale": half_at(blocks, 0).view(rows, -1)})
    return None
