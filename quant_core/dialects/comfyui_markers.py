"""ComfyUI's markers as other programs and older releases write them, brought into one form."""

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
_LEAST_EXPERT_SIDE = 32
_OTHER_NAMES = {
    **dict.fromkeys((f"{FP8}_rowwise", f"{FP8}_blockwise", f"{FP8}_block3d"), FP8),
    "int8_rowwise": INT8,
    "int8_lodewise": BLOCK_INT8,
    "hybrid_mxfp8": "mxfp8",
}
_READ = {"format", "params", "full_precision_matrix_mult", "convrot", "convrot_groupsize", "group_size", "block_size"}
_READ |= {"linear_dtype", "num_experts", "per_row", "per_channel", "weight_rotated", "backing", "quant_group_size"}
_REMARKS = {"shape", "features", "dtype", "sym", "symmetric", "bits", "scaling_mode", "is_weight"}
_REMARKS |= {"name", "comment", "version", "source", "tool", "producer", "quantizer"}
"""These, and keys that end in one of them, repeat what the tensors show or say where they came from."""


def _apply_scale(checkpoint: Checkpoint, prefix: str, name: str) -> None:
    """For what cannot stay packed: a convolution, or a layer that a converter left in float and still gave a scale."""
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
        # The header's names may lack a prefix that the keys have, or the reverse. A stale one may name floats.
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
        # Some converters write a 1 for each of the weight's scales.
        if scale is not None and (scale.numel() == 1 or not (scale.is_meta or (scale == 1).all())):
            tensors[prefix + "input_scale"] = scale


def _is_bank(weight: Tensor | None) -> bool:
    """ComfyUI does not need `num_experts`. A convolution's last side is its kernel, which is shorter."""
    return weight is not None and weight.ndim == 3 and min(weight.shape[1:]) >= _LEAST_EXPERT_SIDE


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
    """The layers with a marker. The header form and the older scaled fp8 are first rewritten as markers."""
    if HEADER in checkpoint.metadata:
        _from_header(checkpoint)
    _from_scaled_fp8(checkpoint)
    _decode_convolutions(checkpoint)
    return checkpoint.layers_with("comfy_quant")


def _unstated_format(checkpoint: Checkpoint, prefix: str, marker: Marker) -> str:
    """ComfyUI-INT8-Fast names none, but says whether it rotated."""
    codes = checkpoint.tensors.get(prefix + "weight")
    if codes is None:
        raise ValueError(f"{prefix}weight is missing")
    if codes.dtype in DTYPES.values():
        return FP8
    if codes.dtype == torch.int8 and marker.keys() & {"convrot", "per_row"} and "linear_dtype" not in marker:
        return INT8
    if codes.dtype == torch.int8:
        raise Unreadable(*UNMARKED_INT8)
    raise Unreadable(f"its marker names no format, and its weight of {codes.dtype} could be in several")


def take_marker(checkpoint: Checkpoint, prefix: str) -> Marker:
    """With the format under the name that the readers know."""
    marker = checkpoint.take_json(prefix + "comfy_quant")
    marker = {**(marker.get("params") or {}), **marker}
    if _is_bank(checkpoint.tensors.get(prefix + "weight")):
        marker.setdefault("num_experts", len(checkpoint.tensors[prefix + "weight"]))
    name = marker.get("format") or _unstated_format(checkpoint, prefix, marker)
    if name == "hybrid_mxfp8":  # A second scale, for cards that have no MXFP8 product.
        checkpoint.tensors.pop(prefix + "weight_scalar", None)
    if name == "int4_cr" and marker.get("backing") in ("w4a4", "w4a8"):  # Q4_CR in a GGUF file.
        name, marker = "convrot_w4a4", {"linear_dtype": "int8" if marker["backing"] == "w4a8" else "int4", **marker}
    return marker | {"format": _OTHER_NAMES.get(name, name)}


def refuse_unknown_keys(marker: Mapping[str, Any]) -> None:
    """One that is set may stand for a rotation or a shift, which the tensors would not show."""
    for key, value in marker.items():
        if value and key not in _READ and not {key, key.rpartition("_")[2]} & _REMARKS:
            raise Unreadable(f"its {marker['format']} marker has the key {key!r}, which may change what its codes mean")
