"""Take over weights that were made elsewhere, and pack new values like an existing weight."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from .backends import PackedBackend, QuantBackend
from .dialects import Checkpoint
from .dialects.base import json_tensor
from .dialects.comfyui import COMFYUI
from .layouts.narrow_int8 import NARROW_INT8
from .packed import Packed, shape_of
from .registry import QUANT_METHODS, build_backend
from .tensor import wrap

_KITCHEN_FORMATS = {
    "TensorCoreFP8Layout": "float8_e4m3fn",
    "TensorCoreMXFP8Layout": "mxfp8",
    "TensorCoreNVFP4Layout": "nvfp4",
    "TensorWiseINT8Layout": "int8_tensorwise",
    "TensorCoreConvRotW4A4Layout": "convrot_w4a4",
    "AsymW4A8Int8Layout": "asym_w4a8_int8",
}
_NEAREST_METHODS = {
    "int8": "comfy_kitchen_int8_w8a8",
    "rotated_int4": "comfy_kitchen_int4_w4a4",
    "fp8": "comfy_kitchen_fp8_w8a8",
    "mxfp8": "comfy_kitchen_mxfp8",
    "nvfp4": "fouroversix_nvfp4",
    "mxfp4": "fouroversix_mxfp4",
    "grouped_int4": "torchao_8da4w",
    "bitsandbytes_4bit": "bitsandbytes_nf4",
    "bitsandbytes_int8": "bitsandbytes_int8",
    "block_fp8": "compressed_tensors_fp8",
}


def adopt(
    weight: QuantizedTensor, extras: Mapping[str, Tensor] | None = None, full_precision: bool = False
) -> QuantizedTensor:
    """A weight in one of comfy-kitchen's layouts as one of ours, over the same bytes. Any other is returned as is.

    `extras` are the layer's other tensors in ComfyUI's dialect, such as `input_scale`.
    """
    names = [cls.__name__ for cls in weight.layout_cls.__mro__ if cls.__name__ in _KITCHEN_FORMATS]
    if not names or weight.ndim != 2:
        return weight
    marker: dict[str, Any] = {"format": _KITCHEN_FORMATS[names[0]], "full_precision_matrix_mult": full_precision}
    for name in ("convrot", "convrot_groupsize", "group_size", "linear_dtype"):
        if hasattr(weight.params, name):
            marker[name] = getattr(weight.params, name)
    try:
        tensors = {**(extras or {}), **weight.state_dict("weight"), "comfy_quant": json_tensor(marker)}
        if "weight_scale" in tensors and tensors["weight_scale"] is None:  # ComfyUI loads fp8 that has no scale.
            tensors["weight_scale"] = torch.ones((), device=weight.device)
        packed = COMFYUI.read(Checkpoint(tensors, {}), "")
    except ValueError:  # A variant that a newer comfy-kitchen has added.
        return weight
    return wrap(replace(packed, shape=shape_of(weight), dtype=weight.dtype))


def _nearest_method(old: Packed) -> QuantBackend:
    """For a weight that another program made. A weight-only layer stays one."""
    if old.layout == NARROW_INT8:
        return build_backend("comfy_kitchen_int{bits}_w{bits}a8".format_map(old.settings), {})
    bits = 8 * old.nbytes / (old.shape[0] * old.shape[1])
    name = _NEAREST_METHODS.get(old.layout)
    if name is None or (old.settings.get("full_precision") and "int" in old.layout):
        fine = {"group_size": 32, "symmetric": False}
        return (
            build_backend("compressed_tensors_int4", fine)
            if bits < 5.2
            else build_backend("compressed_tensors_int8", {"group_size": -1})
        )
    return build_backend(name, {})


def repack(old: Packed, values: Tensor) -> Tensor:
    """Pack new values by the method that made `old`, or else by the nearest one. Float if none fits the shape."""
    backend = build_backend(old.method, old.options) if old.method in QUANT_METHODS else _nearest_method(old)
    if not isinstance(backend, PackedBackend) or backend.unfit(old.shape):
        return values.to(old.dtype)
    new = backend.config.pack(values, old.dtype)
    if old.settings.get("full_precision") and new.layout == old.layout:
        new = replace(new, settings={**new.settings, "full_precision": True})
    return wrap(new)
