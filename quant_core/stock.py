"""What to say of a file and ComfyUI's own loaders, whose formats depend on their release."""

from collections.abc import Iterable

from torch import Tensor

from .dialects.comfyui import format_of
from .layouts import label
from .layouts.integer import INT8
from .layouts.narrow_int8 import NARROW_INT8
from .packed import Packed
from .tensor import is_packed, unwrap

_FIRST_RELEASE = {"asym_w4a8_int8": (0, 31), "w6a8_int8": (0, 38)}
"""Of the formats that came after the oldest ComfyUI that the pack runs on."""
_UNRELEASED = ("w3a8_int8", "w5a8_int8")


def is_unreleased(weight: Packed) -> bool:
    return format_of(weight) in _UNRELEASED


def _verdict(weights: list[Packed], opens: bool, stock_node: str, own_node: str, subject: str) -> str:
    sentence = f"{subject} opens with {own_node}, and without this pack in {stock_node}"
    refusal = f"{subject} opens only with {own_node}."
    if names := " and ".join(sorted({label(weight) for weight in weights if is_unreleased(weight)})):
        if opens:
            return f"{sentence} of a ComfyUI that has {names}, as this one does."
        return f"{refusal} No release of ComfyUI is known to read {names}."
    recent = {(_FIRST_RELEASE[format_of(w)], label(w)) for w in weights if format_of(w) in _FIRST_RELEASE}
    if not recent:
        return f"{sentence}." if opens else refusal
    (major, minor), name = max(recent)
    if opens:
        return f"{sentence}, from ComfyUI {major}.{minor} on."
    return (
        f"{refusal} Stock loaders read {name} from ComfyUI {major}.{minor} on, but not in a file saved on an older one."
    )


def opens_with(
    tensors: Iterable[Tensor], opens: bool, stock_node: str, own_node: str, subject: str = "The saved file"
) -> str:
    """A line for a report. `opens` says whether the file is left open to the stock loader, or guarded."""
    weights = [unwrap(tensor) for tensor in tensors if is_packed(tensor)]
    line = _verdict(weights, opens, stock_node, own_node, subject)
    unrounded = sum(w.layout in (INT8, NARROW_INT8) and bool(w.settings.get("full_precision")) for w in weights)
    if opens and unrounded:
        line += f" That loader may round the activations of the {unrounded} integer layers that keep them in float."
    return line
