"""ComfyUI's dialect: `weight`, its scales, and a JSON marker `comfy_quant`."""

import math
from typing import Any

import torch
from torch import Tensor

from ..comfy_format.guard import HEADER as HEADER
from ..errors import Unreadable
from ..layouts import LAYOUTS, PRE_SCALE, ROTATION, ComfyFormat, comfy_format_of, rotation_of, with_checked_scales
from ..layouts.affine import BLOCK_FP8, BLOCK_INT8
from ..layouts.bank import BANK, bank_of, expert
from ..layouts.float8 import DTYPES, FP8
from ..layouts.integer import INT8, ROTATED_INT4
from ..layouts.microscaled import MXFP8, NVFP4
from ..layouts.narrow_int8 import CODEBOOK_BITS, NARROW_INT8, PLANES
from ..layouts.rotation import ROTATION_SIZES
from ..packed import Packed, shape_of
from . import comfyui_markers as markers
from .base import UNSTATED_DTYPE, Checkpoint, Dialect, Stored, json_tensor, register_dialect
from .cast_codes import as_codes
from .comfyui_markers import Marker

LayerContents = tuple[int, dict[str, Tensor], dict[str, Any]]
"""A layer's number of inputs, its parts as the file stores them, and its settings."""


def _row_scales(checkpoint: Checkpoint, prefix: str, codes: Tensor, marker: Marker) -> dict[str, Tensor]:
    scale = checkpoint.take(prefix + "weight_scale")
    if scale.shape == (1, codes.shape[1]) and scale.numel() > 1 and not marker.get("per_row"):
        raise Unreadable(f"it is {marker['format']} with a scale for each column")
    return {"scale": scale}


def _rotation(marker: Marker, width: int) -> int:
    size = marker.get("convrot_groupsize", 256)
    if size not in ROTATION_SIZES or width % size:
        raise ValueError(f"its Hadamard rotation size of {size!r} is not valid for {width} inputs")
    return int(size)


def _fp8(checkpoint: Checkpoint, prefix: str, codes: Tensor, marker: Marker) -> LayerContents:
    # The dtype overrides the marker.
    kind = next((kind for kind, dtype in DTYPES.items() if codes.dtype == dtype), None)
    return codes.shape[1], _row_scales(checkpoint, prefix, codes, marker), {"kind": kind} if kind else {}


def _nvfp4(checkpoint: Checkpoint, prefix: str, codes: Tensor, marker: Marker) -> LayerContents:
    parts = {
        "scale": checkpoint.take(prefix + "weight_scale_2"),
        "block_scale": checkpoint.take(prefix + "weight_scale"),
    }
    return codes.shape[1] * 2, parts, {}


def _mxfp8(checkpoint: Checkpoint, prefix: str, codes: Tensor, marker: Marker) -> LayerContents:
    return codes.shape[1], {"block_scale": checkpoint.take(prefix + "weight_scale")}, {}


def _int8(checkpoint: Checkpoint, prefix: str, codes: Tensor, marker: Marker) -> LayerContents:
    settings = {ROTATION: _rotation(marker, codes.shape[1]) if marker.get("convrot") else 0}
    return codes.shape[1], _row_scales(checkpoint, prefix, codes, marker), settings


def _int4(checkpoint: Checkpoint, prefix: str, codes: Tensor, marker: Marker) -> LayerContents:
    columns, product = codes.shape[1] * 2, marker.get("linear_dtype", "int4")
    settings = {ROTATION: _rotation(marker, columns)} | ({} if product == "int4" else {"linear_dtype": product})
    return columns, {"scale": checkpoint.take(prefix + "weight_scale")}, settings


def _narrow(checkpoint: Checkpoint, prefix: str, codes: Tensor, marker: Marker) -> LayerContents:
    """Read W3A8 to W6A8. The bit width follows from a row's size, as in comfy-kitchen, which has one class for all."""
    scales = checkpoint.take(prefix + "weight_s_rel")
    if scales.ndim != 2 or len(scales) != len(codes):
        raise ValueError(f"its group scales of shape {tuple(scales.shape)} do not fit {len(codes)} rows")
    columns = scales.shape[1] * marker.get("group_size", 16)
    bits = codes.shape[1] * 8 / columns
    if bits not in PLANES or prefix + "weight_correction" in checkpoint.tensors:
        raise Unreadable(
            f"it is a variant of {marker['format']} that Quant Core does not read, with zero points or a bit width "
            "outside 3 to 6"
        )
    parts = {"scale": checkpoint.take(prefix + "weight_s_channel"), "group_scale": scales}
    if bits == 3 or prefix + "weight_codebook" in checkpoint.tensors:
        if bits not in CODEBOOK_BITS:
            raise ValueError(f"it has a codebook, which {bits:g}-bit weights never have")
        parts["codebook"] = checkpoint.take(prefix + "weight_codebook")
    return columns, parts, {"bits": int(bits), ROTATION: _rotation(marker, columns)}


_READERS = {INT8: _int8, NARROW_INT8: _narrow, ROTATED_INT4: _int4, FP8: _fp8, MXFP8: _mxfp8, NVFP4: _nvfp4}
FORMATS: dict[str, tuple[str, ComfyFormat]] = {
    form.name: (layout, form) for layout in _READERS for form in LAYOUTS[layout].comfy_formats
}


def _keys(form: ComfyFormat) -> dict[str, tuple[str, torch.dtype | None]]:
    return {**form.keys, "input_scale": ("input_scale", None)}


def _read(checkpoint: Checkpoint, prefix: str) -> Packed:
    marker = markers.take_marker(checkpoint, prefix)
    name, scale = marker["format"], checkpoint.tensors.get(prefix + "weight_scale")
    if name not in FORMATS and name != markers.BLOCK_INT8:
        raise Unreadable(f"its format is {name!r}, which Quant Core does not read")
    markers.refuse_unknown_keys(marker)
    if marker.get("convrot") and name in FORMATS and not LAYOUTS[FORMATS[name][0]].is_rotated:
        raise Unreadable(f"it is {name} with a Hadamard rotation, which Quant Core does not read")
    if "num_experts" in marker and name in FORMATS:
        return _read_bank(checkpoint, prefix, marker)
    sides = [] if scale is None else [side for side in scale.shape if side > 1]
    if name == markers.BLOCK_INT8 or (FORMATS[name][0] == FP8 and len(sides) > (0 if marker.get("group_size") else 1)):
        return _read_blocks(checkpoint, prefix, marker)
    return _read_matrix(checkpoint, prefix, marker)


def _take_codes(checkpoint: Checkpoint, prefix: str, name: str, dtype: torch.dtype) -> Tensor:
    """Claim a layer's codes. Like ComfyUI, accept codes that have been cast to a wider float dtype."""
    stored = checkpoint.take(prefix + "weight")
    codes = as_codes(stored, dtype) if stored.is_floating_point() and stored.element_size() > 1 else stored
    if codes is None or codes.dtype not in (
        torch.uint8,
        *(DTYPES.values() if dtype.is_floating_point else [torch.int8]),
    ):
        raise ValueError(f"a weight of {stored.dtype} does not fit the format {name!r}")
    if codes.ndim != 2:
        raise Unreadable(f"it is {name} of shape {tuple(codes.shape)}, and Quant Core reads that only for a matrix")
    return codes


def _stated_block(marker: Marker) -> int:
    stated = marker.get("group_size") or marker.get("block_size") or 1
    *others, size = stated if isinstance(stated, list) else [stated]
    if others not in ([], [1], [size]):
        raise Unreadable(f"it is {marker['format']} in blocks of {stated}, which Quant Core does not read")
    return int(size)


def _unstated_block(rows: int, columns: int, scale: Tensor) -> int:
    """Infer the block size. A writer either divides a row evenly, or uses a power of two with a partial last block."""
    if scale.numel() == 1:
        return max(rows, columns)
    if scale.ndim < 2:
        return 1
    down, across = scale.shape[:2]
    even = [] if columns % across else [columns // across]
    # Scales have a third dimension only if a row was divided evenly.
    usual = (16, 32, 64, 128, 256, 512) if scale.ndim == 2 else ()
    fitting = {
        (1 if down == rows else min(size, rows), min(size, columns)): size
        for size in (*usual, *even)
        if math.ceil(columns / size) == across and down in (rows, math.ceil(rows / size))
    }
    if len(fitting) > 1:
        raise Unreadable(
            f"the file states no block size, and its scales fit both {' and '.join(map(str, fitting.values()))}",
            "Load it with the node pack that made it, or download a copy that states its group_size",
        )
    return next(iter([*fitting.values(), *even]), 1)


def _read_blocks(checkpoint: Checkpoint, prefix: str, marker: Marker) -> Packed:
    """Read int8 or fp8 with a scale for each square block or each group in a row. ComfyUI itself cannot read these."""
    is_int8, (_, form) = marker["format"] == markers.BLOCK_INT8, FORMATS.get(marker["format"], FORMATS[markers.INT8])
    codes, scale = (
        _take_codes(checkpoint, prefix, marker["format"], form.codes),
        checkpoint.take(prefix + "weight_scale"),
    )
    checkpoint.tensors.pop(prefix + "input_scale", None)  # These layouts multiply in float.
    rows, columns = shape_of(codes)
    size = _stated_block(marker)
    size = size if size > 1 else _unstated_block(rows, columns, scale)
    block = [1 if scale.numel() == rows * math.ceil(columns / size) else size, size]
    if is_int8:
        settings = {"block": block, ROTATION: _rotation(marker, columns) if marker.get("convrot") else 0}
        return Packed(BLOCK_INT8, (rows, columns), UNSTATED_DTYPE, codes.view(torch.int8), {"scale": scale}, settings)
    kind = next((kind for kind, dtype in DTYPES.items() if codes.dtype == dtype), form.settings["kind"])
    settings = {"block": [min(block[0], rows), min(size, columns)], "kind": kind}
    return Packed(BLOCK_FP8, (rows, columns), UNSTATED_DTYPE, codes.view(torch.uint8), {"scale": scale}, settings)


def _read_bank(checkpoint: Checkpoint, prefix: str, marker: Marker) -> Packed:
    """Read a bank of experts. Each tensor has a leading axis of experts, unless all experts share the tensor."""
    codes, count = checkpoint.take(prefix + "weight"), marker["num_experts"]
    if codes.ndim != 3 or len(codes) != count:
        raise ValueError(f"a weight of shape {tuple(codes.shape)} is not that of {count} experts")
    keys = {name: prefix + key for name, (key, _) in _keys(FORMATS[marker["format"]][1]).items()}
    stored = {key: checkpoint.take(key) for key in keys.values() if key in checkpoint.tensors}
    shared = {key for key in stored if key.endswith(("codebook", "pre_quant_scale")) and stored[key].ndim == 1}
    of_first_expert = {key: part[0] for key, part in stored.items() if part.shape[:1] == (count,) and key not in shared}
    if codes.element_size() > 1:
        raise ValueError(f"a weight of {codes.dtype} does not fit the format {marker['format']!r}")
    first = _read_matrix(Checkpoint(stored | of_first_expert | {prefix + "weight": codes[0]}, {}), prefix, marker)
    parts = {
        name: stored[keys[name]].view(like.dtype) if like.dtype == torch.uint8 else stored[keys[name]].to(like.dtype)
        for name, like in first.parts.items()
    }
    return bank_of(first, codes.view(first.codes.dtype), parts)


def _read_matrix(checkpoint: Checkpoint, prefix: str, marker: Marker) -> Packed:
    layout, form = FORMATS[marker["format"]]
    codes = _take_codes(checkpoint, prefix, form.name, form.codes)
    columns, parts, settings = _READERS[layout](checkpoint, prefix, codes, marker)
    if PRE_SCALE in form.keys and prefix + "pre_quant_scale" in checkpoint.tensors:
        parts[PRE_SCALE] = checkpoint.take(prefix + "pre_quant_scale")
    if prefix + "input_scale" in checkpoint.tensors:
        parts["input_scale"] = checkpoint.take(prefix + "input_scale")
    settings = {**form.settings, **settings} | (
        {"full_precision": True} if marker.get("full_precision_matrix_mult") else {}
    )
    held = torch.uint8 if form.codes.is_floating_point else form.codes
    return with_checked_scales(Packed(layout, (len(codes), columns), UNSTATED_DTYPE, codes.view(held), parts, settings))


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


# This dialect is tried before compressed-tensors, which also has a `weight_scale`.
COMFYUI = register_dialect(Dialect("comfyui", (*_READERS, BANK), markers.find_markers, _read, _write, priority=20))
