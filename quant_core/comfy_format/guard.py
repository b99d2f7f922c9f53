"""Make ComfyUI's own loaders fail on a file that they would otherwise misread in silence.

They look a layer's format up in a table, so a sentence in its place becomes the error's text.
"""

import json
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .components import Component

HEADER = "_quantization_metadata"
_DECOY = "t5_yproj"
"""A Linear by which ComfyUI recognises one small family of models without reading any shape."""


@dataclass(frozen=True)
class Guard:
    metadata: dict[str, str]
    decoys: dict[str, Tensor] = field(default_factory=dict)


def _sentence(component: Component) -> str:
    return f"This file needs the {component.own_loader} node of the Quant Core pack"


def at_layer(layer: str, component: Component) -> Guard:
    """For a file whose model ComfyUI recognises. The layer must have the key `weight`."""
    return Guard({HEADER: json.dumps({"format_version": "1.0", "layers": {layer: {"format": _sentence(component)}}})})


def by_decoy(component: Component) -> Guard:
    """For a model that ComfyUI would not recognise. It takes `model.` for a prefix, so it sees only the decoy."""
    return Guard(at_layer(_DECOY, component).metadata, {f"model.{_DECOY}.weight": torch.empty(0)})


def by_broken_header(component: Component) -> Guard:
    """For an encoder whose formats Load CLIP does not read. A header that is not JSON stops it, if less helpfully."""
    return Guard({HEADER: _sentence(component)})
