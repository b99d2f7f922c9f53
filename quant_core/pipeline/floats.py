"""How much of a quantized model is still in float, why, and what would help."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ..errors import format_size
from ..planning import Decision, Reason
from ..support.vocabulary import input_name

_MUCH, _WORTH_NAMING = 0.25, 0.05
_LEAST_EXPERT_SIDE = 32
_EXPERTS, _CONVOLUTIONS = "banks of experts", "convolutions"
_AS_ASKED = (Reason.KEPT, Reason.EXCLUDED, Reason.NOT_TARGETED)


@dataclass(frozen=True)
class FloatReason:
    """Of some tensors' staying in float."""

    text: str
    remedy: str = ""
    is_linear: bool = True


@dataclass
class FloatTotal:
    count: int = 0
    weights: int = 0
    size: int = 0

    def add(self, weights: int, size: int) -> None:
        self.count, self.weights, self.size = self.count + 1, self.weights + weights, self.size + size


def cause_of(decision: Decision) -> FloatReason:
    if decision.reason is Reason.UNFIT:
        return FloatReason(decision.note, decision.remedy)
    if decision.reason is Reason.PROTECTED:
        way = input_name("protect_sensitive") or "give a rule that names them"
        return FloatReason("the preset protects them", f"To take them, at a cost in quality, {way}.")
    if decision.reason is Reason.UNBALANCED:
        return FloatReason("their columns differ so much in size that rounding would harm the output")
    if decision.reason in _AS_ASKED:
        return FloatReason("the rules or the selection leave them out")
    return FloatReason(decision.note)


def beyond_linears(tensors: Iterable[Tensor]) -> dict[FloatReason, FloatTotal]:
    """The float weights that no method takes, told by their shapes. A table of positions has a first side of 1."""
    found: dict[FloatReason, FloatTotal] = {}
    for tensor in tensors:
        if tensor.ndim > 2 and tensor.shape[0] > 1 and not isinstance(tensor, QuantizedTensor):
            kind = _EXPERTS if tensor.ndim == 3 and min(tensor.shape[1:]) >= _LEAST_EXPERT_SIDE else _CONVOLUTIONS
            cause = FloatReason(f"they are {kind}, and only Linear layers are quantized", is_linear=False)
            found.setdefault(cause, FloatTotal()).add(math.prod(tensor.shape), tensor.nbytes)
    return found


def _line(cause: FloatReason, amount: FloatTotal, weights: int, layers: int) -> str:
    subject = f"{amount.count} of {layers} layers" if cause.is_linear else f"{amount.count} tensors"
    share = f"{amount.weights / weights:.0%} of the weights, {format_size(amount.size)}"
    return f"{subject} ({share}) are in float: {cause.text}. {cause.remedy}".rstrip()


def account(
    causes: dict[FloatReason, FloatTotal], whole: FloatTotal, in_float: FloatTotal
) -> tuple[Sequence[str], Sequence[str]]:
    """The lines to open a report with, and those that can wait. `whole` counts the layers and all the weights."""
    weights = max(1, whole.weights)
    ranked = sorted(causes.items(), key=lambda item: -item[1].weights)
    lines = {cause: _line(cause, amount, weights, whole.count) for cause, amount in ranked}
    is_much = in_float.weights >= _MUCH * weights or any(
        cause.remedy and amount.count >= 2 * _MUCH * whole.count for cause, amount in ranked
    )
    first = [
        cause
        for cause, amount in (ranked if is_much else ())
        if amount.weights >= _WORTH_NAMING * weights or (cause.is_linear and amount.count >= _MUCH * whole.count)
    ]
    later = [lines[c] for c, amount in ranked if c not in first and not c.is_linear and amount.weights >= weights / 100]
    if not first:
        return [], later
    total = f"{in_float.weights / weights:.0%} of the weights ({format_size(in_float.size)}) stay in float."
    return [total, *(lines[cause] for cause in first)], later
