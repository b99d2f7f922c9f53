"""ComfyUI's dialect: `weight`, its scales, and a JSON marker `comfy_quant`."""

import json
from typing import Any

import torch
from torch import Tensor

from ..comfy_format.guard import HEADER as HEADER
from ..comfy_format.prefixes import tails
from ..layouts import LAYOUTS, ROTATION, ComfyFormat, comfy_format_of, rotation_of
from ..layouts.bank import BANK, bank_of, expert
from ..layouts.codes import round_up
from ..layouts.float8 import DTYPES, FP8
from ..layouts.integer import INT8, ROTATED_INT4
from ..layouts.microscaled import MXFP8, NVFP4
from ..layouts.narrow_int8 import CODEBOOK_BITS, NARROW_INT8, PLANES
from ..layouts.rotation import ROTATION_SIZES
from ..packed import Packed, shape_of
from .base import UNSTATED_DTYPE, Checkpoint, Dialect, Stored, json_tensor, register_dialect

Marker = dict[str, Any]
Contents = tuple[int, dict[str, Tensor], dict[str, Any]]
"""A layer's true width, its parts and its settings."""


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
        by_tail = {tail: marker for name, marker in markers.items() for tail in tails(name)}
        for prefix in checkpoint.layers_with("weight"):
            # The header's names may lack a prefix that the keys have, or the reverse. A stale one may name floats.
            names = tails(prefix.rstrip("."))
            marker = markers.get(names[0]) or next((by_tail[tail] for tail in names if tail in by_tail), None)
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


def _rotation(marker: Marker, width: int) -> int:
    size = marker.get("convrot_groupsize", 256)
    if size not in ROTATION_SIZES or width % size:
        raise ValueError(f"a rotation group of {size!r} does not fit {width} inputs")
    return int(size)


def _fp8(checkpoint: Checkpoint, prefix: str, codes: Tensor, marker: Marker) -> Contents:
    kind = next((kind for kind, dtype in DTYPES.items() if codes.dtype == dtype), None)  # It outranks the marker.
    return (
        codes.shape[1],
        {"scale": _row_scales(checkpoint, prefix + "weight_scale", len(codes))},
        {"kind": kind} if kind else {},
    )


def _nvfp4(checkpoint: Checkpoint, prefix: str, codes: Tensor, marker: Marker) -> Contents:
    parts = {
        "scale": checkpoint.take(prefix + "weight_scale_2", 1).float().reshape(()),
        "block_scale": _block_scales(checkpoint, prefix + "weight_scale", len(codes), codes.shape[1] // 8),
    }
    if prefix + "pre_quant_scale" in checkpoint.tensors:
        parts["pre_scale"] = checkpoint.take(prefix + "pre_quant_scale").flatten()
    return codes.shape[1] * 2, parts, {}


def _mxfp8(checkpoint: Checkpoint, prefix: str, codes: Tensor, marker: Marker) -> Contents:
    rows, columns = codes.shape
    return columns, {"block_scale": _block_scales(checkpoint, prefix + "weight_scale", rows, columns // 32)}, {}


def _int8(checkpoint: Checkpoint, prefix: str, codes: Tensor, marker: Marker) -> Contents:
    rows, columns = codes.shape
    settings = {ROTATION: _rotation(marker, columns) if marker.get("convrot") else 0}
    return columns, {"scale": _row_scales(checkpoint, prefix + "weight_scale", rows)}, settings


def _int4(checkpoint: Checkpoint, prefix: str, codes: Tensor, marker: Marker) -> Contents:
    columns, product = codes.shape[1] * 2, marker.get("linear_dtype", "int4")
    settings = {ROTATION: _rotation(marker, columns)} | ({} if product == "int4" else {"linear_dtype": product})
    return columns, {"scale": checkpoint.take(prefix + "weight_scale", len(codes)).float().flatten()}, settings


def _narrow(checkpoint: Checkpoint, prefix: str, codes: Tensor, marker: Marker) -> Contents:
    """The bits follow from the width of a row, as in comfy-kitchen, whose one class holds all four formats."""
    scales = checkpoint.take(prefix + "weight_s_rel")
    if scales.ndim != 2 or len(scales) != len(codes):
        raise ValueError(f"its group scales of shape {tuple(scales.shape)} do not fit {len(codes)} rows")
    columns = scales.shape[1] * marker.get("group_size", 16)
    bits = codes.shape[1] * 8 / columns
    if bits not in PLANES or prefix + "weight_correction" in checkpoint.tensors:
        raise ValueError("of these formats, this release reads only 3 to 6 bits without zero points")
    parts = {
        "scale": checkpoint.take(prefix + "weight_s_channel", len(codes)).float().flatten(),
        "group_scale": scales.view(torch.uint8) if scales.element_size() == 1 else scales.float(),
    }
    if bits == 3 or prefix + "weight_codebook" in checkpoint.tensors:
        if bits not in CODEBOOK_BITS:
            raise ValueError(f"it has a codebook, which codes of {bits:g} bits never have")
        parts["codebook"] = checkpoint.take(prefix + "weight_codebook", 1 << int(bits)).float().flatten()
    return columns, parts, {"bits": int(bits), ROTATION: _rotation(marker, columns)}


_READERS = {INT8: _int8, NARROW_INT8: _narrow, ROTATED_INT4: _int4, FP8: _fp8, MXFP8: _mxfp8, NVFP4: _nvfp4}
FORMATS: dict[str, tuple[str, ComfyFormat]] = {
    form.name: (layout, form) for layout in _READERS for form in LAYOUTS[layout].comfy_formats
}


def _keys(form: ComfyFormat) -> dict[str, tuple[str, torch.dtype | None]]:
    return {**form.keys, "input_scale": ("input_scale", None)}


def _read(checkpoint: Checkpoint, prefix: str) -> Packed:
    marker = checkpoint.take_json(prefix + "comfy_quant")
    marker = {**(marker.get("params") or {}), **marker}
    if marker["format"] not in FORMATS:
        raise ValueError(f"its format {marker['format']!r} is not one that this release reads")
    return (_read_bank if "num_experts" in marker else _read_matrix)(checkpoint, prefix, marker)


def _read_bank(checkpoint: Checkpoint, prefix: str, marker: Marker) -> Packed:
    """Each tensor has a leading axis of experts, unless they all share it."""
    codes, count = checkpoint.take(prefix + "weight"), marker["num_experts"]
    if codes.ndim != 3 or len(codes) != count:
        raise ValueError(f"a weight of shape {tuple(codes.shape)} is not that of {count} experts")
    keys = {name: prefix + key for name, (key, _) in _keys(FORMATS[marker["format"]][1]).items()}
    stored = {key: checkpoint.take(key) for key in keys.values() if key in checkpoint.tensors}
    shared = {key for key in stored if key.endswith(("codebook", "pre_quant_scale")) and stored[key].ndim == 1}
    own = {key: part[0] for key, part in stored.items() if part.shape[:1] == (count,) and key not in shared}
    first = _read_matrix(Checkpoint(stored | own | {prefix + "weight": codes[0]}, {}), prefix, marker)
    parts = {
        name: stored[keys[name]].view(like.dtype) if like.dtype == torch.uint8 else stored[keys[name]].to(like.dtype)
        for name, like in first.parts.items()
    }
    return bank_of(first, codes.view(first.codes.dtype), parts)


def _read_matrix(checkpoint: Checkpoint, prefix: str, marker: Marker) -> Packed:
    (layout, form), codes = FORMATS[marker["format"]], checkpoint.take(prefix + "weight")
    if codes.dtype not in (torch.uint8, *(DTYPES.values() if form.codes.is_floating_point else [torch.int8])):
        raise ValueError(f"a weight of {codes.dtype} does not fit the format {form.name!r}")
    rows, _ = shape_of(codes)
    columns, parts, settings = _READERS[layout](checkpoint, prefix, codes, marker)
    if prefix + "input_scale" in checkpoint.tensors:
        parts["input_scale"] = checkpoint.take(prefix + "input_scale", 1).float().reshape(())
    settings = {**form.settings, **settings} | (
        {"full_precision": True} if marker.get("full_precision_matrix_mult") else {}
    )
    held = torch.uint8 if form.codes.is_floating_point else form.codes
    return Packed(layout, (rows, columns), UNSTATED_DTYPE, codes.view(held), parts, settings)


def _write(weight: Packed) -> Stored:
    form = comfy_format_of(weight)
    assert form is not None
    tensors = {"weight": weight.codes.view(form.codes)}
    for name, (key, dtype) in _keys(form).items():
        if (part := weight.parts.get(name)) is not None:
            tensors[key] = part.view(dtype) if dtype and part.dtype == torch.uint8 else part
    marker: Marker = {"format": form.name}
    if weight.layout == BANK:
        marker["num_experts"], weight = len(weight.codes), expert(weight, 0)
    settings = weight.settings
    if "group_scale" in weight.parts:
        marker["group_size"] = weight.shape[1] // weight.parts["group_scale"].shape[1]
    if rotation := rotation_of(weight):
        marker |= {"convrot": True} if weight.layout != ROTATED_INT4 else {}
        marker["convrot_groupsize"] = rotation
    if "linear_dtype" in settings:
        marker["linear_dtype"] = settings["linear_dtype"]
    if settings.get("full_precision"):
        marker["full_precision_matrix_mult"] = True
    return Stored(tensors | {"comfy_quant": json_tensor(marker)})


# Before compressed-tensors, which has a `weight_scale` too.
COMFYUI = register_dialect(Dialect("comfyui", (*_READERS, BANK), _find, _read, _write, priority=20))
