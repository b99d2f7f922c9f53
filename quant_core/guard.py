"""Make ComfyUI's own loaders fail on a file that they would otherwise misread in silence.

They look a layer's format up in a table, so a sentence in its place becomes the error's text.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from . import state
from .dialects.comfyui import HEADER

MODEL_NODE = "Load Prequantized"
ENCODER_NODE = "Load Prequantized Text Encoder"
_DECOY = "t5_yproj"
"""A Linear by which ComfyUI recognises one small family of models without reading any shape."""


@dataclass(frozen=True)
class Guard:
    metadata: dict[str, str]
    decoys: dict[str, Tensor] = field(default_factory=dict)


def _sentence(node: str) -> str:
    return f"This file needs the {node} node of the Quant Core pack"


def at_layer(layer: str, node: str) -> Guard:
    """For a file whose model ComfyUI recognises. The layer must have the key `weight`."""
    return Guard({HEADER: json.dumps({"format_version": "1.0", "layers": {layer: {"format": _sentence(node)}}})})


def by_decoy() -> Guard:
    """For a model that ComfyUI would give up on first. It takes `model.` for a prefix, so it sees only the decoy."""
    return Guard(at_layer(_DECOY, MODEL_NODE).metadata, {f"model.{_DECOY}.weight": torch.empty(0)})


def by_broken_header() -> Guard:
    """For an encoder whose formats Load CLIP does not read. A header that is not JSON stops it, if less helpfully."""
    return Guard({HEADER: _sentence(ENCODER_NODE)})


def guarded(tensors: Mapping[str, Tensor], guard: Guard | None) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors, and its header entries about quantization."""
    if guard is None:
        return dict(tensors), state.header_entry(tensors)
    return {**tensors, **guard.decoys}, state.header_entry(tensors, guard=list(guard.decoys)) | guard.metadata
