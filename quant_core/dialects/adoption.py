"""Convert the weights that ComfyUI has loaded as comfy-kitchen tensors into this pack's packed weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ..tensor import wrap
from . import Checkpoint
from .base import json_tensor
from .comfyui import COMFYUI, FORMATS

_FORMAT_OF_CLASS = {form.kitchen_class: name for name, (_, form) in reversed(FORMATS.items())}


def adopt(
    weight: QuantizedTensor, extras: Mapping[str, Tensor] | None = None, full_precision: bool = False
) -> QuantizedTensor:
    """Wrap a weight in one of comfy-kitchen's layouts as a packed weight, without copying. Others are returned as is.

    `extras` are the layer's other tensors in ComfyUI's dialect, such as `input_scale`.
    """
    names = [cls.__name__ for cls in weight.layout_cls.__mro__ if cls.__name__ in _FORMAT_OF_CLASS]
    if not names or weight.ndim not in (2, 3):
        return weight
    marker: dict[str, Any] = {"format": _FORMAT_OF_CLASS[names[0]], "full_precision_matrix_mult": full_precision}
    if weight.ndim == 3:
        marker["num_experts"] = len(weight)
    for name in ("convrot", "convrot_groupsize", "group_size", "linear_dtype"):
        if hasattr(weight.params, name):
            marker[name] = getattr(weight.params, name)
    try:
        tensors = {**(extras or {}), **weight.state_dict("weight"), "comfy_quant": json_tensor(marker)}
        if "weight_scale" in tensors and tensors["weight_scale"] is None:  # ComfyUI loads fp8 that has no scale.
            tensors["weight_scale"] = torch.ones((), device=weight.device)
        packed = COMFYUI.read(Checkpoint(tensors, {}), "")
    except ValueError:  # The weight is a variant that a newer comfy-kitchen has added.
        return weight
    return wrap(replace(packed, shape=tuple(weight.shape), dtype=weight.dtype))
