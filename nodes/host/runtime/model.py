"""Facts about a patcher's model."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quant_core.checkpoints import state
from quant_core.comfy_format.components import DIFFUSION_MODEL, TEXT_ENCODER, Component
from quant_core.comfy_format.prefixes import PATCHER
from quant_core.errors import QuantError
from quant_core.sources import open_source


def component_of(patcher: Any) -> Component:
    return TEXT_ENCODER if patcher.is_clip else DIFFUSION_MODEL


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


def source_paths(patcher: Any) -> list[Path]:
    """The files that a stock loader made the patcher from."""
    arguments = patcher.cached_patcher_init[1] if patcher.cached_patcher_init else ()
    first = arguments[0] if arguments else None
    return [Path(path) for path in (first if isinstance(first, list) else [first]) if isinstance(path, str | Path)]


def source_metadata(patcher: Any) -> dict[str, str]:
    if hasattr(patcher.model, "quant_core_metadata"):
        return patcher.model.quant_core_metadata
    paths = source_paths(patcher)
    if len(paths) == 1 and paths[0].suffix.lower() in (".safetensors", ".sft"):
        with contextlib.suppress(QuantError):  # It may have been deleted since.
            return state.without_quantization(open_source(paths[0], headers_only=True).metadata)
    return {}
