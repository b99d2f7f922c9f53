"""Choose how to stop ComfyUI's own loaders on a file that they would misread, by asking their own detection."""

from collections.abc import Mapping

from torch import Tensor

from quant_core.guard import ENCODER_NODE, MODEL_NODE, Guard, at_layer, by_broken_header, by_decoy

from .detection import is_recognised, stored_forms
from .text_encoders import kind_of, reads_markers


def _with_weight(tensors: Mapping[str, Tensor], linears: list[str]) -> str | None:
    """ComfyUI reads the format only of a layer that has the key `weight`."""
    forms = stored_forms(tensors)
    return next((name for name in linears if f"{name}.weight" in forms), None)


def model_guard(tensors: Mapping[str, Tensor], metadata: Mapping[str, str], linears: list[str], prefix: str) -> Guard:
    """`tensors` and `linears` are named without the `prefix` that the file's keys get."""
    layer = _with_weight(tensors, linears)
    if layer is not None and (prefix or is_recognised(tensors, metadata)):
        return at_layer(prefix + layer, MODEL_NODE)
    return by_decoy()


def encoder_guard(tensors: Mapping[str, Tensor], linears: list[str]) -> Guard:
    layer = _with_weight(tensors, linears)
    if layer is not None and reads_markers(tensors) and kind_of(stored_forms(tensors)) == kind_of(tensors):
        return at_layer(layer, ENCODER_NODE)
    return by_broken_header()
