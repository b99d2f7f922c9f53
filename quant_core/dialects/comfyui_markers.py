"""Normalize ComfyUI's `comfy_quant` markers, which other programs and older releases write in several forms."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..comfy_format.guard import HEADER
from ..comfy_format.prefixes import tails
from ..errors import Unreadable
from ..layouts.float8 import DTYPES
from ..layouts.scales import ScaleSpec
from .base import UNMARKED_INT8, Checkpoint, json_tensor

Marker = dict[str, Any]
FP8, INT8, BLOCK_INT8 = "float8_e4m3fn", "int8_tensorwise", "int8_blockwise"
_MIN_EXPERT_SIZE = 32
_FORMAT_ALIASES = {
    **dict.fromkeys((f"{FP8}_rowwise", f"{FP8}_blockwise", f"{FP8}_block3d"), FP8),
    "int8_rowwise": INT8,
    "int8_lodewise": BLOCK_INT8,
    "hybrid_mxfp8": "mxfp8",
}
_UNDERSTOOD_KEYS = {
    "format",
    "params",
    "full_precision_matrix_mult",
    "convrot",
    "convrot_groupsize",
    "group_size",
    "block_size",
}
_UNDERSTOOD_KEYS |= {
    "linear_dtype",
    "num_experts",
    "per_row",
    "per_channel",
    "weight_rotated",
    "backing",
    "quant_group_size",
}
_INFORMATIONAL_KEYS = {"shape", "features", "dtype", "sym", "symmetric", "bits", "scaling_mode", "is_weight"}
_INFORMATIONAL_KEYS |= {"name", "comment", "version", "source", "tool", "producer", "quantizer"}
"""Marker keys that only repeat what the tensors show or name their origin. Keys that end in one count too."""


def _apply_scale(checkpoint: Checkpoint, prefix: str, name: str) -> None:
    """Dequantize what cannot stay packed: a convolution, or a layer that a converter left in float but gave a scale."""
    weight, scale = checkpoint.tensors[prefix + "weight"], checkpoint.take(prefix + name)
    scale = ScaleSpec.by_row(scale, len(weight)).checked(prefix + name, scale)
    for unused in ("scale_input", "input_scale", "comfy_quant"):
        checkpoint.tensors.pop(prefix + unused, None)
    if not scale.is_meta and not scale.isfinite().all():
        raise ValueError(f"{prefix}{name} is not finite")
    if not weight.is_floating_point() or not (scale.is_meta or (scale == 1).all()):
        checkpoint.tensors[prefix + "weight"] = weight.float().mul(scale.reshape(-1, *[1] * (weight.ndim - 1)))


def _from_header(checkpoint: Checkpoint) -> None:
    tensors, markers = checkpoint.tensors, dict(json.loads(checkpoint.metadata[HEADER])["layers"])
    by_tail = {tail: marker for name, marker in markers.items() for tail in tails(name)}
    for prefix in checkpoint.layers_with("weight"):
        # The header's names may lack a prefix that the keys have, or the reverse. A stale header may list float layers.
        names = tails(prefix.rstrip("."))
        marker = markers.get(names[0]) or next((by_tail[tail] for tail in names if tail in by_tail), None)
        if marker is not None and (
            tensors[prefix + "weight"].element_size() == 1 or prefix + "weight_scale" in tensors
        ):
            tensors.setdefault(
                prefix + "comfy_quant", json_tensor({"format": marker} if isinstance(marker, str) else marker)
            )


def _from_scaled_fp8(checkpoint: Checkpoint) -> None:
    tensors = checkpoint.tensors
    flags = {root: tensors.pop(root + "scaled_fp8").numel() == 2 for root in checkpoint.layers_with("scaled_fp8")}
    for prefix in checkpoint.layers_with("scale_weight"):
        weight = tensors.get(prefix + "weight")
        if weight is not None and weight.is_floating_point() and (weight.element_size() > 1 or weight.ndim > 2):
            _apply_scale(checkpoint, prefix, "scale_weight")
            continue
        full_precision = next((flag for root, flag in flags.items() if prefix.startswith(root)), True)
        is_int8 = weight is not None and weight.dtype == torch.int8
        marker = {} if is_int8 else {"format": FP8, "full_precision_matrix_mult": full_precision}
        tensors.setdefault(prefix + "comfy_quant", json_tensor(marker))
        tensors[prefix + "weight_scale"] = tensors.pop(prefix + "scale_weight")
        scale = tensors.pop(prefix + "scale_input", None)
        # Some converters write a placeholder `scale_input` with a 1 for each of the weight's scales.
        if scale is not None and (scale.numel() == 1 or not (scale.is_meta or (scale == 1).all())):
            tensors[prefix + "input_scale"] = scale


def _is_bank(weight: Tensor | None) -> bool:
    """Recognise a bank of experts by its shape, as `num_experts` is optional. A convolution's kernel is smaller."""
    return weight is not None and weight.ndim == 3 and min(weight.shape[1:]) >= _MIN_EXPERT_SIZE


def _decode_convolutions(checkpoint: Checkpoint) -> None:
    tensors = checkpoint.tensors
    for prefix in checkpoint.layers_with("weight_scale"):
        if (weight := tensors.get(prefix + "weight")) is None or weight.ndim < 3:
            continue
        key = prefix + "comfy_quant"
        marker = Checkpoint({key: tensors[key]}, {}).take_json(key) if key in tensors else {}
        is_int8 = weight.dtype == torch.int8 and marker.get("format") == INT8 and not marker.get("convrot")
        if (is_int8 or weight.dtype in DTYPES.values()) and not (
            "num_experts" in marker or (marker and _is_bank(weight))
        ):
            _apply_scale(checkpoint, prefix, "weight_scale")


def find_markers(checkpoint: Checkpoint) -> list[str]:
    """Return the layers that have a marker, after converting header entries and legacy scaled fp8 to markers."""
    if HEADER in checkpoint.metadata:
        _from_header(checkpoint)
    _from_scaled_fp8(checkpoint)
    _decode_convolutions(checkpoint)
    return checkpoint.layers_with("comfy_quant")


def _unstated_format(checkpoint: Checkpoint, prefix: str, marker: Marker) -> str:
    """Infer the format of a marker that names none. ComfyUI-INT8-Fast writes such markers, but states its rotation."""
    codes = checkpoint.tensors.get(prefix + "weight")
    if codes is None:
        raise ValueError(f"{prefix}weight is missing")
    if codes.dtype in DTYPES.values():
        return FP8
    if codes.dtype == torch.int8 and marker.keys() & {"convrot", "per_row"} and "linear_dtype" not in marker:
        return INT8
    if codes.dtype == torch.int8:
        raise Unreadable(*UNMARKED_INT8)
    raise Unreadable(f"the file does not name its format, and several formats use {codes.dtype} weights")


def take_marker(checkpoint: Checkpoint, prefix: str) -> Marker:
    """Claim a layer's marker, with its format translated to a name that the readers know."""
    marker = checkpoint.take_json(prefix + "comfy_quant")
    marker = {**(marker.get("params") or {}), **marker}
    if _is_bank(checkpoint.tensors.get(prefix + "weight")):
        marker.setdefault("num_experts", len(checkpoint.tensors[prefix + "weight"]))
    name = marker.get("format") or _unstated_format(checkpoint, prefix, marker)
    if name == "hybrid_mxfp8":  # Drop the second scale, which is for GPUs without MXFP8 support.
        checkpoint.tensors.pop(prefix + "weight_scalar", None)
    if name == "int4_cr" and marker.get("backing") in ("w4a4", "w4a8"):  # Q4_CR in a GGUF file.
        name, marker = "convrot_w4a4", {"linear_dtype": "int8" if marker["backing"] == "w4a8" else "int4", **marker}
    return marker | {"format": _FORMAT_ALIASES.get(name, name)}


def refuse_unknown_keys(marker: Mapping[str, Any]) -> None:
    """Refuse a marker with an unknown key that is set. It could mean a rotation or shift that no tensor shows."""
    for key, value in marker.items():
        if value and key not in _UNDERSTOOD_KEYS and not {key, key.rpartition("_")[2]} & _INFORMATIONAL_KEYS:
            raise Unreadable(
                f"its {marker['format']} format marker has the unknown setting {key!r}, which may change how its "
                "weights must be read"
            )
