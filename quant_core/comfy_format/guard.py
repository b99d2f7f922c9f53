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


def at_layers(component: Component, *layers: str) -> Guard:
    """For a file whose model ComfyUI recognises. A layer must have the key `weight`."""
    markers = {layer: {"format": _sentence(component)} for layer in layers}
    return Guard({HEADER: json.dumps({"format_version": "1.0", "layers": markers})})


def by_decoy(component: Component, prefix: str, layer: str | None) -> Guard:
    """For a model that ComfyUI would not recognise.

    In a file with no prefix it takes `model.` for one, and so sees only the decoy. Behind a prefix it sees the model
    too, and may take it for its own family after all; then `layer` stops it.
    """
    layers = [prefix + _DECOY, *filter(None, [layer])] if prefix else [_DECOY]
    return Guard(at_layers(component, *layers).metadata, {f"{prefix or 'model.'}{_DECOY}.weight": torch.empty(0)})


def by_broken_header(component: Component) -> Guard:
    """For an encoder whose formats Load CLIP does not read. A header that is not JSON stops it, if less helpfully."""
    return Guard({HEADER: _sentence(component)})
