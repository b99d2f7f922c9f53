"""How ComfyUI's own loader would take a file, and the source's metadata, which it may need."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import comfy.model_detection
import comfy.quant_ops
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from quant_core import state
from quant_core.backends import PackedBackend
from quant_core.dialects.comfyui import format_of
from quant_core.errors import QuantError
from quant_core.layouts.float8 import FP8
from quant_core.packed import Packed
from quant_core.planning import Rule
from quant_core.sources import open_source
from quant_core.tensor import is_packed, unwrap


def root_of(model: nn.Module) -> tuple[nn.Module, str]:
    """The module that a file holds, and its prefix among the patcher's keys."""
    inner = getattr(model, "diffusion_model", None)
    return (inner, "diffusion_model.") if isinstance(inner, nn.Module) else (model, "")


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


def detect(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> object:
    try:
        return comfy.model_detection.detect_unet_config(tensors, "", metadata=dict(metadata))
    except Exception:  # Whatever it trips over, the stock loader would too.
        return None


class _Watched(dict[str, Tensor]):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(tensors)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Tensor:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)


def widths_read(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> set[str]:
    """The weights whose width decides which model ComfyUI builds, found by halving each one that it looks at."""
    watched = _Watched(tensors)
    config = detect(watched, metadata)
    found = set()
    for key in watched.read:
        if key in tensors and tensors[key].ndim == 2:
            rows, columns = tensors[key].shape
            if detect({**tensors, key: torch.empty(rows, columns // 2, device="meta")}, metadata) != config:
                found.add(key)
    return found


def stored_forms(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The keys and shapes that the file will have."""
    forms = {}
    for key, value in tensors.items():
        if isinstance(value, QuantizedTensor):
            forms.update({name: part.to("meta") for name, part in state.store(key, value)[0].items()})
        else:
            forms[key] = value
    return forms


def is_recognised(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bool:
    """Whether the stock loader builds the same model from the saved file as from the true shapes."""
    return detect(stored_forms(tensors), metadata) == detect(tensors, metadata)


def _stock_runs(weight: Packed) -> bool:
    """ComfyUI multiplies fp8 with a scale per row wrongly."""
    if weight.layout == FP8 and weight.parts["scale"].numel() > 1:
        return False
    return format_of(weight) in comfy.quant_ops.QUANT_ALGOS


def has_format_of(rule: Rule) -> bool:
    """Whether this ComfyUI runs what a built-in method makes."""
    backend = rule.backend()
    assert isinstance(backend, PackedBackend)
    return _stock_runs(backend.config.pack(torch.zeros(32, 256, device="cpu"), torch.float32))


def has_stock_layouts(tensors: Mapping[str, Tensor]) -> bool:
    quantized = [value for value in tensors.values() if isinstance(value, QuantizedTensor)]
    return all(is_packed(weight) and _stock_runs(unwrap(weight)) for weight in quantized)


def builds(tensors: Mapping[str, Tensor], metadata: Mapping[str, str], model_config: Any) -> bool:
    """Whether ComfyUI would build the given configuration from these tensors."""
    detected = detect(tensors, metadata)
    found = None if detected is None else comfy.model_detection.model_config_from_unet_config(detected, tensors, "")
    if found is None or type(found) is not type(model_config):
        return False
    return all(found.unet_config.get(key) == value for key, value in model_config.unet_config.items() if key != "dtype")


def opens_in_stock(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bool:
    return has_stock_layouts(tensors) and is_recognised(tensors, metadata)
