"""The dialect of compressed-tensors, which llm-compressor writes and vLLM reads.

The config is used where there is one. Without it, a layer is read only if its tensors are unambiguous.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import Unreadable
from ..layouts import ScaleSpec, moves
from ..layouts.affine import AFFINE, BLOCK_FP8, pack_bits, unpack_bits
from ..layouts.codes import fp8_to_float, pack_nibbles, round_up, unswizzle
from ..layouts.float8 import DTYPES
from ..layouts.microscaled import MXFP4, MXFP8, NVFP4
from ..packed import Packed, shape_of
from ..solvers import given_scales
from ..support.limits import check_shape
from .base import UNMARKED_INT8, UNSTATED_DTYPE, Checkpoint, Dialect, Stored, register_dialect
from .cast_codes import as_codes, codes_or_weights
from .compressed_config import SCHEME, Schemes, gather

_NO_CONFIG = "no config.json or format marker says which of several possible formats it is in"
_ADD_CONFIG = "Put the model's config.json beside the file or, if there is none, use the loader that it was made for"
_MIN_E8M0_BYTE = 64
"""Real scales are far below this and real E8M0 bytes are not, so larger float "scales" are bytes cast to float."""
_STATIC_INPUT = ("input_scale", "input_zero_point")
_WEIGHT_PARTS = ("", "_packed", "_scale", "_global_scale", "_shape", "_zero_point", "_g_idx")
_NAMES = (*(f"weight{part}" for part in _WEIGHT_PARTS), "input_global_scale", *_STATIC_INPUT)


def _find(checkpoint: Checkpoint) -> list[str]:
    for prefix in checkpoint.layers_with("weight_scale_inv"):  # DeepSeek's name for the same block scales.
        checkpoint.tensors[prefix + "weight_scale"] = checkpoint.tensors.pop(prefix + "weight_scale_inv")
    return list(dict.fromkeys(checkpoint.layers_with("weight_packed") + checkpoint.layers_with("weight_scale")))


def _block(arguments: Mapping[str, Any], shape: tuple[int, int], scale: Tensor) -> list[int]:
    """Return the block size: the rows and columns that share a scale."""
    (rows, columns), strategy = shape, arguments.get("strategy")
    if scale.numel() == 1 and strategy not in ("group", "block", "channel"):
        return [rows, columns]
    counts = (len(scale), scale.numel() // len(scale))
    if arguments.get("block_structure"):
        stated = arguments["block_structure"]
        block = [int(side) for side in (stated.split("x") if isinstance(stated, str) else stated)]
    elif (arguments.get("group_size") or -1) > 0:
        block = [1, int(arguments["group_size"])]
    elif counts[0] == rows and columns % counts[1] == 0:
        block = [1, columns // counts[1]]
    else:  # Edge blocks may be partial, so the size can be inferred only for whole blocks of the usual 128 x 128.
        block = [128, 128]
        if shape != (counts[0] * 128, counts[1] * 128):
            raise Unreadable(f"its scales of shape {tuple(scale.shape)} do not fit, or {_NO_CONFIG}", _ADD_CONFIG)
    if min(block) < 1 or counts != (math.ceil(rows / block[0]), math.ceil(columns / block[1])):
        raise ValueError(f"its scales of shape {tuple(scale.shape)} do not fit blocks of {block}")
    return [min(block[0], rows), min(block[1], columns)]


def _words(data: Tensor) -> Tensor:
    if data.dtype != torch.int32:
        raise ValueError(f"its packed values are {data.dtype}, not int32")
    return data.flatten().contiguous().view(torch.uint8).view(len(data), -1)


def _read_blocks(checkpoint: Checkpoint, prefix: str, scheme: Mapping[str, Any], data: Tensor, scale: Tensor) -> Packed:
    arguments, tensors = scheme.get("weights", {}), checkpoint.tensors
    is_fp8 = data.dtype in DTYPES.values() or (data.is_floating_point() and arguments.get("type") == "float")
    bits, shape = arguments.get("num_bits", 8), shape_of(data)
    if data.dtype == torch.int32:
        rows, columns = checkpoint.take(prefix + "weight_shape", 2).tolist()
        check_shape("weight_shape", (rows, columns))
        fitting = [n for n in range(1, 9) if data.shape == (rows, math.ceil(columns * n / 32))]
        if not (bits in fitting if arguments else len(fitting) == 1):
            raise ValueError(f"its packed values of shape {tuple(data.shape)} do not fit {(rows, columns)}")
        bits, shape = bits if arguments else fitting[0], (rows, columns)
    elif not arguments and not is_fp8 and (data.dtype != torch.int8 or scale.dtype == torch.float32):
        raise Unreadable(*UNMARKED_INT8) if data.dtype == torch.int8 else Unreadable(_NO_CONFIG, _ADD_CONFIG)
    tensors.pop(prefix + "weight_shape", None)
    if bits not in range(1, 9):
        raise Unreadable(f"it is compressed-tensors with {bits} bits, which Quant Core does not read")
    block = _block(arguments, shape, scale)
    counts = tuple(math.ceil(side / size) for side, size in zip(shape, block, strict=True))
    parts = {"scale": ScaleSpec(counts, "float").checked("weight_scale", scale)}
    if data.is_floating_point() and data.element_size() > 1:
        dtype, top = (torch.float8_e4m3fn, 448) if is_fp8 else (torch.int8, 1 << bits - 1)
        data = codes_or_weights(data, dtype, top, parts["scale"].abs().max())
    if prefix + "weight_zero_point" in tensors:
        zero = checkpoint.take(prefix + "weight_zero_point")
        # Zero points are bit-packed along the rows. With one row, their count equals that of unpacked ones.
        if zero.dtype == torch.int32 and (data.dtype == torch.int32 or zero.numel() != scale.numel()):
            zero = unpack_bits(_words(zero.t()), bits, len(parts["scale"])).t()
        if zero.ndim == 2 and zero.shape != parts["scale"].shape:
            raise ValueError(f"its zero points of shape {tuple(zero.shape)} do not fit its scales")
        if not arguments.get("symmetric", False) or (not zero.is_meta and zero.float().any()):
            parts["zero"] = zero.to(torch.int8).reshape(parts["scale"].shape)
    elif arguments.get("symmetric") is False:
        raise ValueError(f"{prefix}weight_zero_point is missing")
    if prefix + "weight_g_idx" in tensors:
        order = checkpoint.take(prefix + "weight_g_idx", shape[1]).flatten().int()
        if order.is_meta or (order != -1).any():  # A g_idx of all -1 means that activation order was not used.
            if not order.is_meta and not 0 <= order.min() <= order.max() < parts["scale"].shape[1]:
                raise ValueError("its weight_g_idx names groups that it does not have")
            parts["g_idx"] = order
    elif arguments.get("actorder") in ("group", "dynamic", True):
        raise ValueError(f"{prefix}weight_g_idx is missing")
    parts |= {name: checkpoint.take(prefix + name) for name in _STATIC_INPUT if prefix + name in tensors}
    settings: dict[str, Any] = {"block": block}
    if scheme.get("input_activations"):
        settings["activations"] = {**scheme["input_activations"]}
    if is_fp8 or settings.get("activations", {}).get("symmetric"):
        parts.pop("input_zero_point", None)  # An uncompressed model stores zeros.
    if is_fp8:
        parts.pop("zero", None)
        settings["kind"] = next((kind for kind, dtype in DTYPES.items() if dtype == data.dtype), "e4m3")
    else:
        settings["bits"] = bits
    weight = Packed(BLOCK_FP8 if is_fp8 else AFFINE, shape, UNSTATED_DTYPE, data, parts, settings)
    if data.is_floating_point() and data.element_size() > 1:
        return replace(weight, dtype=data.dtype, codes=given_scales.round_blocks(data, weight))
    if is_fp8:
        return replace(weight, codes=data.view(torch.uint8))
    if data.dtype == torch.int8 and bits < 8 and not data.is_meta and (data >> bits - 1).add(1).bitwise_and(~1).any():
        raise ValueError(f"its values do not fit the {bits} bits that the config states")
    return replace(weight, codes=pack_bits(data, bits) if data.dtype == torch.int8 else _words(data))


def _divisor(checkpoint: Checkpoint, key: str) -> Tensor:
    """Claim a global scale that divides. It is checked here, since its reciprocal would hide an infinity."""
    divisor = checkpoint.take_scale(key)
    if not divisor.is_meta and not 0 < divisor < math.inf:
        raise ValueError(f"its scale {key} is not finite and positive")
    return divisor


def _read_microscaled(
    checkpoint: Checkpoint, prefix: str, scheme: Mapping[str, Any], data: Tensor, scale: Tensor
) -> Packed:
    arguments, tensors = scheme.get("weights", {}), checkpoint.tensors
    rows, columns = len(data), data.shape[1] * (2 if data.dtype == torch.uint8 else 1)
    like = Packed("", (rows, columns), UNSTATED_DTYPE, data, {})
    is_nvfp4 = prefix + "weight_global_scale" in tensors
    group, kind = (16, "e4m3") if is_nvfp4 else (32, "e8m0")
    if columns % group or (not is_nvfp4 and scale.dtype == torch.float8_e4m3fn):
        raise ValueError(f"its scales of shape {tuple(scale.shape)} do not fit, or weight_global_scale is missing")
    if not is_nvfp4 and scale.is_floating_point() and not scale.is_meta and scale.float().min() >= _MIN_E8M0_BYTE:
        scale = scale if (data_bytes := as_codes(scale, torch.uint8)) is None else data_bytes
    blocks = ScaleSpec((rows, columns // group), kind).checked("weight_scale", scale)
    if (
        not arguments
        and data.dtype != torch.uint8
        and scale.shape == (round_up(rows, 128), round_up(columns, 128) // 32)
    ):
        # ComfyUI's swizzled scales would have this shape too.
        raise Unreadable(f"it is MXFP8, but {_NO_CONFIG}", _ADD_CONFIG)
    if prefix + "weight_zero_point" in tensors:
        # These formats have no zero point, but an uncompressed model stores zeros.
        del tensors[prefix + "weight_zero_point"]
    weight_only = not scheme.get("input_activations")
    divisor = _divisor(checkpoint, prefix + "weight_global_scale") if is_nvfp4 else blocks.new_ones(())
    if data.element_size() > 1:
        scales, bits = fp8_to_float(blocks, kind) / divisor, arguments["num_bits"]
        data = codes_or_weights(data, torch.float8_e4m3fn, 448, scales.max()) if bits == 8 else data
        if data.element_size() > 1:
            rounded = given_scales.round_microscaled(data, scales, bits)
            data = rounded if bits == 8 else pack_nibbles(rounded, high_first=False)
    if is_nvfp4:
        key, static = prefix + "input_global_scale", {}
        if key in tensors:
            static, weight_only = {"input_scale": 1 / _divisor(checkpoint, key)}, weight_only and bool(scheme)
        return moves.nvfp4(like, data, blocks, 1 / divisor, weight_only, **static)
    if data.dtype == torch.uint8:
        return replace(like, layout=MXFP4, codes=data, parts={"block_scale": blocks})
    if data.dtype != torch.float8_e4m3fn:
        raise Unreadable(f"it is compressed-tensors with MX values of {data.dtype}, which Quant Core does not read")
    return moves.mxfp8(like, data.view(torch.uint8), blocks, weight_only)


def _read_as(checkpoint: Checkpoint, prefix: str, scheme: Mapping[str, Any]) -> Packed:
    arguments = scheme.get("weights", {})
    kind, bits = str(arguments.get("type", "int")), arguments.get("num_bits", 8)
    if kind != "int" and (kind, bits) not in (("float", 4), ("float", 8)):
        raise Unreadable(f"it is compressed-tensors with {kind} weights of {bits} bits, which Quant Core does not read")
    is_packed = prefix + "weight_packed" in checkpoint.tensors
    data, scale = (
        checkpoint.take(prefix + name) for name in ("weight_packed" if is_packed else "weight", "weight_scale")
    )
    if is_packed and data.is_floating_point() and data.element_size() > 1:
        if (codes := as_codes(data, torch.uint8)) is None or prefix + "weight_shape" in checkpoint.tensors:
            raise Unreadable(
                f"its compressed-tensors weights were cast to {data.dtype}, which has destroyed most of them",
                "Use the file from before that conversion",
            )
        data = codes
    if data.ndim != 2 or not data.numel() or not scale.numel():
        raise ValueError(f"a weight of shape {tuple(data.shape)} is not that of a Linear layer or an embedding")
    if data.is_floating_point() and data.element_size() > 1 and not arguments:
        raise Unreadable(f"it has scales beside a float weight, but {_NO_CONFIG}", _ADD_CONFIG)
    microscaled = data.dtype == torch.uint8 or scale.dtype in (torch.uint8, torch.float8_e8m0fnu)
    if arguments.get("type") == "float" and data.element_size() > 1:
        microscaled |= arguments["num_bits"] == 4 or "uint8" in str(arguments.get("scale_dtype"))
    return (_read_microscaled if microscaled else _read_blocks)(checkpoint, prefix, scheme, data, scale)


def _read(checkpoint: Checkpoint, prefix: str) -> Packed:
    if prefix + "weight_scale_2" in checkpoint.tensors:
        raise Unreadable(
            "it is NVFP4, but nothing says whether in NVIDIA Model Optimizer's variant or in ComfyUI's",
            "Put Model Optimizer's config.json beside the file, or download a copy made for ComfyUI",
        )
    if COMPRESSED_TENSORS.name not in checkpoint.indexes:
        checkpoint.indexes[COMPRESSED_TENSORS.name] = Schemes(checkpoint.config)
    *others, last = checkpoint.indexes[COMPRESSED_TENSORS.name].of(prefix.rstrip(".")) or [{}]
    # Groups may target module classes, which a file does not record. Use the first group that the tensors fit.
    for scheme in others:
        before = {key: checkpoint.tensors[key] for name in _NAMES if (key := prefix + name) in checkpoint.tensors}
        try:
            return _read_as(checkpoint, prefix, scheme)
        except ValueError:
            checkpoint.tensors.update(before)
    return _read_as(checkpoint, prefix, last)


def _title(checkpoint: Checkpoint, prefix: str) -> str:
    """Name the format in errors.

    Many programs write a `weight_scale`, so that key does not prove compressed-tensors.
    """
    is_sure = checkpoint.config.get("quant_method") == "compressed-tensors"
    return "compressed-tensors" if is_sure or prefix + "weight_packed" in checkpoint.tensors else "scaled"


def _write_blocks(weight: Packed) -> tuple[dict[str, Tensor], dict[str, Any]]:
    parts, settings, (rows, columns) = weight.parts, weight.settings, weight.shape
    (height, width), bits, scale = settings["block"], settings.get("bits", 8), parts["scale"]
    arguments = {
        "num_bits": bits,
        "type": "int" if weight.layout == AFFINE else "float",
        "symmetric": "zero" not in parts,
    }
    if (height, width) == (rows, columns) and rows > 1:
        arguments, scale = arguments | {"strategy": "tensor"}, scale.reshape(1)
    elif height > 1:
        arguments |= {"strategy": "block", "block_structure": [height, width]}
    elif width == columns:
        arguments["strategy"] = "channel"
    else:
        arguments |= {"strategy": "group", "group_size": width}
    tensors = {"weight_scale": scale} | {name: parts[name] for name in _STATIC_INPUT if name in parts}
    if "g_idx" in parts:
        tensors["weight_g_idx"], arguments["actorder"] = parts["g_idx"], "group"
    if "zero" in parts:
        tensors["weight_zero_point"] = parts["zero"].reshape(scale.shape)
    if weight.layout == BLOCK_FP8:
        name, tensors["weight"] = "float-quantized", weight.codes.view(DTYPES[settings["kind"]])
    elif bits == 8 and "activations" in settings:
        name, tensors["weight"] = "int-quantized", unpack_bits(weight.codes, 8, columns)
    else:
        name, tensors["weight_packed"] = "pack-quantized", weight.codes.view(torch.int32)
        tensors["weight_shape"] = torch.tensor(weight.shape, device="cpu")
        if "zero" in parts and height == 1:
            tensors["weight_zero_point"] = pack_bits(parts["zero"].t(), bits).view(torch.int32).t()
    return tensors, {"format": name, "weights": arguments, "input_activations": settings.get("activations")}


def _write_microscaled(weight: Packed) -> tuple[dict[str, Tensor], dict[str, Any]]:
    parts, (rows, columns) = weight.parts, weight.shape
    group, bits = (16 if weight.layout == NVFP4 else 32), (8 if weight.layout == MXFP8 else 4)
    blocks = parts["block_scale"] if weight.layout == MXFP4 else unswizzle(parts["block_scale"], rows, columns // group)
    arguments = {"num_bits": bits, "type": "float", "symmetric": True, "group_size": group}
    arguments |= {"strategy": "group", "scale_dtype": "torch.uint8"}
    codes, activations = weight.codes[:rows], None
    if weight.layout == MXFP4:
        name, tensors = "mxfp4-pack-quantized", {"weight_packed": codes, "weight_scale": blocks}
    elif weight.layout == MXFP8:
        name, tensors = "mxfp8-quantized", {"weight": codes.view(torch.float8_e4m3fn), "weight_scale": blocks}
        activations = arguments | {"dynamic": True}
    else:
        arguments |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
        name, tensors = "nvfp4-pack-quantized", {"weight_packed": moves.swap_halves(codes)}
        tensors |= {
            "weight_scale": blocks.view(torch.float8_e4m3fn),
            "weight_global_scale": 1 / parts["scale"].reshape(1),
        }
        if "input_scale" in parts and not weight.settings.get("full_precision"):
            tensors["input_global_scale"] = 1 / parts["input_scale"].reshape(1)
            activations = arguments | {"dynamic": "local"}
    activations = None if weight.settings.get("full_precision") else activations
    return tensors, {"format": name, "weights": arguments, "input_activations": activations}


def _write(weight: Packed) -> Stored:
    tensors, scheme = (_write_blocks if weight.layout in (AFFINE, BLOCK_FP8) else _write_microscaled)(weight)
    return Stored(tensors, {SCHEME: json.dumps(scheme)})


COMPRESSED_TENSORS = register_dialect(
    Dialect("compressed-tensors", (AFFINE, BLOCK_FP8), _find, _read, _write, gather, priority=30, title=_title)
)
