"""Make ComfyUI's own loaders fail on a file that they would otherwise misread in silence.

They look a layer's format up in a table, so a sentence in its place becomes the error's text.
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
"""A Linear by which ComfyUI recognises one small family of models without reading any shape."""
HIDDEN = "quant_core_hidden."
"""In front of the few keys of a file by which Load CLIP would know it, or whose place a decoy takes."""
_TELLING = re.compile(
    r"text_model\.(encoder\.layers\.(0|1|22|30)\.mlp\.fc1|embeddings\.position_embedding)\.weight"
    r"|model\.encoder\.layers\.0\.mixer\.Wqkv\.weight"
)
_T5_LAYER = "encoder.block.0.layer.0.SelfAttention.q"
_T5_MARK = "encoder.block.23.layer.1.DenseReluDense.wi_1.weight"
_T5_XXL_ROWS = 10240
_NORMS = ("encoder.final_layer_norm", "text_model.final_layer_norm", "model.layers.0.input_layernorm", "model.emb_ln")
"""One of each architecture to which a loader of several files may hand a file that it does not know."""


@dataclass(frozen=True)
class Guard:
    metadata: dict[str, str]
    decoys: dict[str, Tensor] = field(default_factory=dict)

    def around(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The file's tensors, with the decoys."""
        hides = _T5_MARK in self.decoys
        hidden = {key for key in tensors if key in self.decoys or _TELLING.fullmatch(key)} if hides else ()
        return {HIDDEN * (key in hidden) + key: value for key, value in tensors.items()} | self.decoys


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


def as_another_encoder(component: Component) -> Guard:
    """For an encoder whose formats Load CLIP does not read. The file poses as T5-XXL, for which it reads them.

    Where a loader builds no such T5, a norm of the wrong shape stops it, if less helpfully.
    """
    decoys = {f"{name}.weight": torch.empty(0) for name in (_T5_LAYER, *_NORMS)}
    return Guard(at_layers(component, _T5_LAYER).metadata, decoys | {_T5_MARK: torch.empty(_T5_XXL_ROWS, 0)})
