"""Reads basic facts from a patcher: its model's family, its compute dtype and its root module."""

from typing import Any

import torch
from torch import nn

from quant_core import families
from quant_core.comfy_format.components import DIFFUSION_MODEL, TEXT_ENCODER, Component
from quant_core.comfy_format.prefixes import PATCHER


def component_of(patcher: Any) -> Component:
    return TEXT_ENCODER if patcher.is_clip else DIFFUSION_MODEL


def config_classes(patcher: Any) -> list[str]:
    return [cls.__name__ for cls in type(getattr(patcher.model, "model_config", None)).__mro__]


def family_of(patcher: Any) -> families.Family:
    return families.TEXT_ENCODER if patcher.is_clip else families.family_for(config_classes(patcher))


def compute_dtype(patcher: Any) -> torch.dtype:
    """The dtype of the activations."""
    cast = patcher.object_patches.get("manual_cast_dtype", getattr(patcher.model, "manual_cast_dtype", None))
    if "manual_cast_dtype" not in patcher.object_patches:
        cast = patcher.object_patches_backup.get("manual_cast_dtype", cast)
    dtype = cast if isinstance(cast, torch.dtype) else patcher.model_dtype()
    return dtype if dtype in (torch.float16, torch.bfloat16) else torch.float32


def root_of(model: nn.Module) -> tuple[nn.Module, str]:
    """The module that a file holds, and its prefix among the patcher's keys."""
    inner = getattr(model, "diffusion_model", None)
    return (inner, PATCHER) if isinstance(inner, nn.Module) else (model, "")
