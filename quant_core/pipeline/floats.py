"""Explains how much of a quantized model is still in float, why, and what would change that."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ..errors import format_size
from ..planning import Decision, Reason
from ..support.vocabulary import input_name

_MUCH = 0.25
"""From this share of the weights in float, the report points it out."""
_WORTH_NAMING = 0.05
"""A reason that accounts for this share of the weights is then named."""
_LEAST_EXPERT_SIDE = 32
_EXPERTS, _CONVOLUTIONS = "banks of experts", "convolutions"
_AS_ASKED = (Reason.KEPT, Reason.EXCLUDED, Reason.NOT_TARGETED)


@dataclass(frozen=True)
class FloatReason:
    """Why some tensors were not quantized, and what the user can do about it."""

    text: str
    remedy: str = ""
    is_linear: bool = True


@dataclass
class FloatTotal:
    """A number of tensors, with their number of weights and their bytes."""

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
        return FloatReason("they are sensitive layers", f"To quantize them at a cost in quality, {way}.")
    if decision.reason is Reason.UNBALANCED:
        return FloatReason("their columns differ so much in size that quantizing them would harm the output")
    if decision.reason in _AS_ASKED:
        return FloatReason("the rules or the selection leave them out")
    return FloatReason(decision.note)


def beyond_linears(tensors: Iterable[Tensor]) -> dict[FloatReason, FloatTotal]:
    """The convolutions and expert weights, which no method quantizes. They are recognised by their shapes.

    A tensor whose first dimension is 1 is a position embedding, and is not counted.
    """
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
    return f"{subject} ({share}) are left in float: {cause.text}. {cause.remedy}".rstrip()


def explain_floats(
    causes: dict[FloatReason, FloatTotal], whole: FloatTotal, in_float: FloatTotal
) -> tuple[Sequence[str], Sequence[str]]:
    """The lines that follow the summary, and those for the details. `whole` counts the layers and all the weights."""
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
    total = f"{in_float.weights / weights:.0%} of the weights ({format_size(in_float.size)}) are not quantized."
    return [total, *(lines[cause] for cause in first)], later
