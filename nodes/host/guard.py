"""Make ComfyUI's own loaders fail on a file that they would otherwise misread in silence.

They look a layer's format up in a table, so a sentence in its place becomes the error's text.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from quant_core.dialects.comfyui import HEADER

from .detection import is_recognised, stored_forms
from .text_encoders import kind_of, reads_markers

_DECOY = "t5_yproj"
"""A Linear by which ComfyUI recognises one small family of models without reading any shape."""


@dataclass(frozen=True)
class Guard:
    metadata: dict[str, str]
    decoys: dict[str, Tensor] = field(default_factory=dict)


def _sentence(node: str) -> str:
    return f"This file needs the {node} node of the Quant Core pack"


def _refusal(layer: str, node: str) -> dict[str, str]:
    return {HEADER: json.dumps({"format_version": "1.0", "layers": {layer: {"format": _sentence(node)}}})}


def _with_weight(tensors: Mapping[str, Tensor], linears: list[str]) -> str | None:
    """ComfyUI reads the format only of a layer that has the key `weight`."""
    forms = stored_forms(tensors)
    return next((name for name in linears if f"{name}.weight" in forms), None)


def model_guard(tensors: Mapping[str, Tensor], metadata: Mapping[str, str], linears: list[str], prefix: str) -> Guard:
    """`tensors` and `linears` are named without the `prefix` that the file's keys get."""
    layer = _with_weight(tensors, linears)
    if layer is not None and (prefix or is_recognised(tensors, metadata)):
        return Guard(_refusal(prefix + layer, "Load Prequantized"))
    # The loader would give up before it met the sentence. It takes `model.` for a prefix, so it sees only the decoy.
    return Guard(_refusal(_DECOY, "Load Prequantized"), {f"model.{_DECOY}.weight": torch.empty(0)})


def encoder_guard(tensors: Mapping[str, Tensor], linears: list[str]) -> Guard:
    node, layer = "Load Prequantized Text Encoder", _with_weight(tensors, linears)
    if layer is not None and reads_markers(tensors) and kind_of(stored_forms(tensors)) == kind_of(tensors):
        return Guard(_refusal(layer, node))
    # Load CLIP reads no layer's format for this encoder. A header that is not JSON stops it, if less helpfully.
    return Guard({HEADER: _sentence(node)})
