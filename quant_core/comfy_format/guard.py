"""Guards, which make ComfyUI's own loaders fail on a file that they would otherwise silently misread.

Those loaders look up each layer's format name in a table. A guard puts a sentence in place of that name, so the
sentence becomes the text of the error.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .components import Component

HEADER = "_quantization_metadata"
_DECOY = "t5_yproj"
"""The name of a Linear by which ComfyUI recognises one small model family without reading any shape."""
HIDDEN = "quant_core_hidden."
"""The prefix that hides a key by which Load CLIP would recognise the file, or whose name a decoy needs."""
_RECOGNISED_BY_LOAD_CLIP = re.compile(
    r"text_model\.(encoder\.layers\.(0|1|22|30)\.mlp\.fc1|embeddings\.position_embedding)\.weight"
    r"|model\.encoder\.layers\.0\.mixer\.Wqkv\.weight"
)
_T5_LAYER = "encoder.block.0.layer.0.SelfAttention.q"
_T5_MARK = "encoder.block.23.layer.1.DenseReluDense.wi_1.weight"
_T5_XXL_ROWS = 10240
_NORMS = ("encoder.final_layer_norm", "text_model.final_layer_norm", "model.layers.0.input_layernorm", "model.emb_ln")
"""A norm of each architecture that a loader of several encoders may assume for a file that it does not recognise."""


@dataclass(frozen=True)
class Guard:
    """The header entries and empty decoy tensors that make ComfyUI's own loader refuse a file."""

    metadata: dict[str, str]
    decoys: dict[str, Tensor] = field(default_factory=dict)

    def around(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the file's tensors with the decoys added, and with the keys hidden that would defeat them."""
        hides = _T5_MARK in self.decoys
        hidden = (
            {key for key in tensors if key in self.decoys or _RECOGNISED_BY_LOAD_CLIP.fullmatch(key)} if hides else ()
        )
        return {HIDDEN + key if key in hidden else key: value for key, value in tensors.items()} | self.decoys


def _sentence(component: Component) -> str:
    return f"This file needs the {component.own_loader} node of the Quant Core pack"


def at_layers(component: Component, *layers: str) -> Guard:
    """Guard a file whose model ComfyUI recognises. Each of the layers must have the key `weight`."""
    markers = {layer: {"format": _sentence(component)} for layer in layers}
    return Guard({HEADER: json.dumps({"format_version": "1.0", "layers": markers})})


def by_decoy(component: Component, prefix: str, layer: str | None) -> Guard:
    """Guard a file whose model ComfyUI would not recognise, with a decoy that it does recognise.

    In a file without a prefix, ComfyUI takes the decoy's `model.` for the prefix, and so sees only the decoy. With a
    prefix it also sees the real model, and may detect that model's family after all; the marker on `layer` then stops
    it.
    """
    layers = [prefix + _DECOY, *filter(None, [layer])] if prefix else [_DECOY]
    return Guard(at_layers(component, *layers).metadata, {f"{prefix or 'model.'}{_DECOY}.weight": torch.empty(0)})


def as_another_encoder(component: Component) -> Guard:
    """Guard a text encoder whose formats Load CLIP ignores, by posing as T5-XXL, for which it does read them.

    A loader that builds no such T5 is stopped by a norm of the wrong shape, although with a less helpful error.
    """
    decoys = {f"{name}.weight": torch.empty(0) for name in (_T5_LAYER, *_NORMS)}
    return Guard(at_layers(component, _T5_LAYER).metadata, decoys | {_T5_MARK: torch.empty(_T5_XXL_ROWS, 0)})
