"""ComfyUI's dialect: `weight`, its scales, and a JSON marker `comfy_quant`."""

import json
from typing import Any

import torch
from torch import Tensor

from ..layouts.codes import round_up
from ..layouts.float8 import DTYPES, FP8
from ..layouts.integer import INT8, ROTATED_INT4
from ..layouts.microscaled import MXFP8, NVFP4
from ..layouts.narrow_int8 import CODEBOOK_BITS, NARROW_INT8
from ..layouts.rotation import GROUPS
from ..packed import Packed, shape_of
from .base import KEY_PREFIXES, UNSTATED_DTYPE, Checkpoint, Dialect, Stored, json_tensor, register_dialect

HEADER = "_quantization_metadata"
_FP8_FORMATS = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
_STORAGE = dict.fromkeys((*_FP8_FORMATS, "mxfp8"), tuple(DTYPES.values()))
_NARROW_FORMATS = {3: "w3a8_int8", 4: "asym_w4a8_int8", 5: "w5a8_int8", 6: "w6a8_int8"}
_FORMATS = {NVFP4: "nvfp4", MXFP8: "mxfp8", INT8: "int8_tensorwise", ROTATED_INT4: "convrot_w4a4"}


def _without_prefix(name: str) -> list[str]:
    return [name.removeprefix(prefix) for prefix in KEY_PREFIXES if name.startswith(prefix)]


def _apply_scale(checkpoint: Checkpoint, prefix: str) -> None:
    """Some converters to the older form also give a scale to layers that they leave in float, and to convolutions."""
    weight, scale = checkpoint.tensors[prefix + "weight"], checkpoint.take(prefix + "scale_weight", 1).float()
    checkpoint.tensors.pop(prefix + "scale_input", None)
    if scale.is_meta or scale == 1:
        return
    if not scale.isfinite():
        raise ValueError(f"{prefix}scale_weight is not finite")
    checkpoint.tensors[prefix + "weight"] = weight.float() * scale.reshape(())


def _find(checkpoint: Checkpoint) -> list[str]:
    """Also rewrites the header form and the older scaled fp8 as markers."""
    tensors = checkpoint.tensors
    if HEADER in checkpoint.metadata:
        markers = dict(json.loads(checkpoint.metadata[HEADER])["layers"])
        by_tail = {tail: marker for name, marker in markers.items() for tail in _without_prefix(name)}
        for prefix in checkpoint.layers_with("weight"):
            # The header's names may lack a prefix that the keys have, or the reverse. A stale one may name floats.
            tails = _without_prefix(prefix.rstrip("."))
            marker = markers.get(tails[0]) or next((by_tail[tail] for tail in tails if tail in by_tail), None)
            if marker is not None and tensors[prefix + "weight"].element_size() == 1:
                tensors.setdefault(prefix + "comfy_quant", json_tensor(marker))
    flags = {root: tensors.pop(root + "scaled_fp8").numel() == 2 for root in checkpoint.layers_with("scaled_fp8")}
    for prefix in checkpoint.layers_with("scale_weight"):
        weight = tensors.get(prefix + "weight")
        if weight is not None and weight.is_floating_point() and (weight.element_size() > 1 or weight.ndim > 2):
            _apply_scale(checkpoint, prefix)
            continue
        full_precision = next((flag for root, flag in flags.items() if prefix.startswith(root)), True)
        tensors[prefix + "comfy_quant"] = json_tensor(
            {"format": "float8_e4m3fn", "full_precision_matrix_mult": full_precision}
        )
        tensors[prefix + "weight_scale"] = tensors.pop(prefix + "scale_weight")
        if prefix + "scale_input" in tensors:
            tensors[prefix + "input_scale"] = tensors.pop(prefix + "scale_input")
    return checkpoint.layers_with("comfy_quant")


def _row_scales(checkpoint: Checkpoint, key: str, rows: int) -> Tensor:
    scale = checkpoint.take(key).float()
    return scale.reshape(()) if scale.numel() == 1 and rows > 1 else scale.reshape(rows, 1)


def _block_scales(checkpoint: Checkpoint, key: str, rows: int, blocks: int) -> Tensor:
    return checkpoint.take_bytes(key, (round_up(rows, 128), round_up(blocks, 4)))


def _group(marker: dict[str, Any], width: int) -> int:
    group = marker.get("convrot_groupsize", 256)
    if group not in GROUPS or width % group:
        raise ValueError(f"a rotation group of {group!r} does not fit {width} inputs")
    return int(group)


def _read_narrow(checkpoint: Checkpoint, prefix: str, codes: Tensor, marker: dict[str, Any]) -> Packed:
    """The bits follow from the width of a row, as in comfy-kitchen, whose one class holds all four formats."""
    scales = checkpoint.take(prefix + "weight_s_rel")
    if scales.ndim != 2 or len(scales) != len(codes):
        raise ValueError(f"its group scales of shape {tuple(scales.shape)} do not fit {len(codes)} rows")
    rows, columns = len(codes), scales.shape[1] * marker.get("group_size", 16)
    bits = codes.shape[1] * 8 / columns
    if bits not in _NARROW_FORMATS or prefix + "weight_correction" in checkpoint.tensors:
        raise ValueError("of these formats, this release reads only 3 to 6 bits without zero points")
    parts = {
        "scale": checkpoint.take(prefix + "weight_s_channel", rows).float().flatten(),
        "group_scale": scales.view(torch.uint8) if scales.element_size() == 1 else scales.float(),
    }
    if bits == 3 or prefix + "weight_codebook" in checkpoint.tensors:
        if bits not in CODEBOOK_BITS:
            raise ValueError(f"it has a codebook, which codes of {bits:g} bits never have")
        parts["codebook"] = checkpoint.take(prefix + "weight_codebook", 1 << int(bits)).float().flatten()
    settings = {"bits": int(bits), "group": _group(marker, columns), **_full_precision(marker)}
    return Packed(NARROW_INT8, (rows, columns), UNSTATED_DTYPE, codes.view(torch.int8), parts, settings)


def _full_precision(marker: dict[str, Any]) -> dict[str, bool]:
    return {"full_precision": True} if marker.get("full_precision_matrix_mult") else {}


def _read(checkpoint: Checkpoint, prefix: str) -> Packed:
    marker = checkpoint.take_json(prefix + "comfy_quant")
    marker = {**(marker.get("params") or {}), **marker}
    stored = checkpoint.tensors.get(prefix + "weight")
    codes = checkpoint.take_bytes(prefix + "weight")
    (rows, columns), name, scale_key = shape_of(codes), marker["format"], prefix + "weight_scale"
    settings: dict[str, Any] = {}
    if stored is not None and stored.dtype not in (torch.uint8, *_STORAGE.get(name, (torch.int8,))):
        raise ValueError(f"a weight of {stored.dtype} does not fit the format {name!r}")
    if name in _NARROW_FORMATS.values():
        return _read_narrow(checkpoint, prefix, codes, marker)
    if name in _FP8_FORMATS:
        kinds = [kind for kind, dtype in DTYPES.items() if stored is not None and stored.dtype == dtype]
        layout, settings = FP8, {"kind": kinds[0] if kinds else _FP8_FORMATS[name]}
        parts = {"scale": _row_scales(checkpoint, scale_key, rows)}
    elif name == "nvfp4":
        layout, columns = NVFP4, columns * 2
        parts = {
            "scale": checkpoint.take(prefix + "weight_scale_2", 1).float().reshape(()),
            "block_scale": _block_scales(checkpoint, scale_key, rows, columns // 16),
        }
        if prefix + "pre_quant_scale" in checkpoint.tensors:
            parts["pre_scale"] = checkpoint.take(prefix + "pre_quant_scale").flatten()
    elif name == "mxfp8":
        layout, parts = MXFP8, {"block_scale": _block_scales(checkpoint, scale_key, rows, columns // 32)}
    elif name == "int8_tensorwise":
        layout, codes, parts = INT8, codes.view(torch.int8), {"scale": _row_scales(checkpoint, scale_key, rows)}
        settings = {"group": _group(marker, columns) if marker.get("convrot") else 0}
    elif name == "convrot_w4a4":
        layout, codes, columns = ROTATED_INT4, codes.view(torch.int8), columns * 2
        parts = {"scale": checkpoint.take(scale_key, rows).float().flatten()}
        settings = {"group": _group(marker, columns)}
        if marker.get("linear_dtype", "int4") != "int4":
            settings["linear_dtype"] = marker["linear_dtype"]
    else:
        raise ValueError(f"its format {name!r} is not one that this release reads")
    if prefix + "input_scale" in checkpoint.tensors:
        parts["input_scale"] = checkpoint.take(prefix + "input_scale", 1).float().reshape(())
    return Packed(layout, (rows, columns), UNSTATED_DTYPE, codes, parts, settings | _full_precision(marker))


def format_of(weight: Packed) -> str:
    """ComfyUI's name for the layout; empty if it has none."""
    if weight.layout == FP8:
        return next(name for name, kind in _FP8_FORMATS.items() if kind == weight.settings["kind"])
    return _NARROW_FORMATS[weight.settings["bits"]] if weight.layout == NARROW_INT8 else _FORMATS.get(weight.layout, "")


def _write(weight: Packed) -> Stored:
    parts, settings = weight.parts, weight.settings
    marker: dict[str, Any] = {"format": format_of(weight)}
    tensors = {"weight": weight.codes}
    if weight.layout == NVFP4:
        tensors |= {"weight_scale": parts["block_scale"].view(torch.float8_e4m3fn), "weight_scale_2": parts["scale"]}
    elif weight.layout == MXFP8:
        # The scales stay bytes: the reader that DynamicVRAM uses does not know the E8M0 dtype.
        tensors = {"weight": weight.codes.view(torch.float8_e4m3fn), "weight_scale": parts["block_scale"]}
    elif weight.layout == NARROW_INT8:
        scales = parts["group_scale"]
        tensors["weight_s_rel"] = scales.view(torch.float8_e4m3fn) if scales.dtype == torch.uint8 else scales
        tensors["weight_s_channel"] = parts["scale"]
        marker["group_size"] = weight.shape[1] // scales.shape[1]
    else:
        tensors["weight_scale"] = parts["scale"]
    if weight.layout == FP8:
        tensors["weight"] = weight.codes.view(DTYPES[settings["kind"]])
    if settings.get("group"):
        marker |= {"convrot": True} if weight.layout != ROTATED_INT4 else {}
        marker["convrot_groupsize"] = settings["group"]
    if "linear_dtype" in settings:
        marker["linear_dtype"] = settings["linear_dtype"]
    if settings.get("full_precision"):
        marker["full_precision_matrix_mult"] = True
    for part, name in (
        ("input_scale", "input_scale"),
        ("pre_scale", "pre_quant_scale"),
        ("codebook", "weight_codebook"),
    ):
        if part in parts:
            tensors[name] = parts[part]
    return Stored(tensors | {"comfy_quant": json_tensor(marker)})


COMFYUI = register_dialect(
    Dialect("comfyui", (INT8, NARROW_INT8, ROTATED_INT4, FP8, MXFP8, NVFP4), _find, _read, _write)
)
