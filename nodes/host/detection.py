"""Asks the running ComfyUI which model its built-in loaders would build from a set of tensors."""

import functools
from collections.abc import Mapping
from typing import Any

import comfy.model_detection
import comfy.quant_ops
import torch
from torch import Tensor

from quant_core.backends import PackedBackend
from quant_core.checkpoints import state
from quant_core.comfy_format.components import DIFFUSION_MODEL, TEXT_ENCODER
from quant_core.comfy_format.stock_loader import StockLoader
from quant_core.dialects.base import json_tensor
from quant_core.layouts import ComfyFormat
from quant_core.planning import Rule
from quant_core.sources.llama_cpp import ARCHITECTURE
from quant_core.tensor import is_packed, unwrap

from .text_encoders import kind_of, reads_markers


def detect(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> object:
    """Return the model configuration that ComfyUI detects from these tensors, or None if it detects none."""
    try:
        return comfy.model_detection.detect_unet_config(tensors, "", metadata=dict(metadata))
    except Exception:  # Any error here would also stop ComfyUI's own loader.
        return None


class _RecordingDict(dict[str, Tensor]):
    """A state dict that records which keys are read."""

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
    """Return the keys of the weights whose width decides which model ComfyUI builds.

    Each matrix that the detection reads is halved in turn, to see whether the detected configuration changes.
    """
    watched = _RecordingDict(tensors)
    config = detect(watched, metadata)
    keys = set()
    for key in watched.read:
        if key in tensors and tensors[key].ndim == 2:
            rows, columns = tensors[key].shape
            if detect({**tensors, key: torch.empty(rows, columns // 2, device="meta")}, metadata) != config:
                keys.add(key)
    return keys


def _stored_forms(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors as a saved file would hold them, with each packed weight split into meta tensors."""
    forms = {}
    for key, value in tensors.items():
        if is_packed(value):
            forms.update({name: part.to("meta") for name, part in state.store(key, value)[0].items()})
        else:
            forms[key] = value
    return forms


class _RunningLoader(StockLoader):
    """A built-in loader that has the quantized formats of the running ComfyUI."""

    def has(self, form: ComfyFormat) -> bool:
        return form.name in comfy.quant_ops.QUANT_ALGOS


class ModelLoader(_RunningLoader):
    """Predicts how the running ComfyUI's Load Diffusion Model would read a file."""

    def __init__(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], prefix: str = "") -> None:
        super().__init__(DIFFUSION_MODEL, tensors, prefix)
        self._metadata = metadata

    def recognises(self) -> bool:
        return detect(_stored_forms(self.tensors), self._metadata) == detect(self.tensors, self._metadata)


class ReleasedModelLoader(ModelLoader):
    """Predicts how the newest ComfyUI release would read a file that is published for other people.

    An older release that lacks a format fails with an error that names the format.
    """

    def has(self, form: ComfyFormat) -> bool:
        return form.since is not None


class EncoderLoader(_RunningLoader):
    """Predicts how the running ComfyUI's Load CLIP would read a file."""

    def __init__(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
        super().__init__(TEXT_ENCODER, tensors)
        self._is_qwen3_vl = (metadata or {}).get(ARCHITECTURE) == "qwen3vl"

    def recognises(self) -> bool:
        kind = kind_of(self.tensors)
        if self._is_qwen3_vl and not any("deepstack" in key for key in self.tensors):
            return False  # Without its vision tower, ComfyUI takes it for another model.
        return kind_of(_stored_forms(self.tensors)) == kind

    def reads_markers(self) -> bool:
        return self._reads_markers

    @functools.cached_property
    def _reads_markers(self) -> bool:
        """A weight in a format that this ComfyUI lacks is tested as fp8, which every kind of layer supports."""
        stored: dict[str, Tensor] = {}
        for key, value in self.tensors.items():
            if is_packed(value) and self.runs(unwrap(value)):
                stored |= state.store(key, value)[0]
            elif is_packed(value):
                stored[key] = torch.empty(value.shape, dtype=torch.float8_e4m3fn, device="meta")
                stored[f"{key}_scale"] = torch.ones(())
                stored[key.removesuffix("weight") + "comfy_quant"] = json_tensor({"format": "float8_e4m3fn"})
            else:
                stored[key] = value
        return reads_markers({key: v if key.endswith("comfy_quant") else v.to("meta") for key, v in stored.items()})


def has_format_of(rule: Rule) -> bool:
    """Return whether the running ComfyUI has the format that the rule's built-in method produces."""
    backend = rule.backend()
    assert isinstance(backend, PackedBackend)
    return ModelLoader({}, {}).runs(backend.config.empty((32, 256), torch.float32))


def builds(tensors: Mapping[str, Tensor], metadata: Mapping[str, str], model_config: Any) -> bool:
    """Whether ComfyUI would build the given configuration from these tensors."""
    detected = detect(tensors, metadata)
    built_config = (
        None if detected is None else comfy.model_detection.model_config_from_unet_config(detected, tensors, "")
    )
    if built_config is None or type(built_config) is not type(model_config):
        return False
    return all(
        built_config.unet_config.get(key) == value for key, value in model_config.unet_config.items() if key != "dtype"
    )
