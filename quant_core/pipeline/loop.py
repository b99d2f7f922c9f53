"""The one loop that packs a plan's layers. Its callers differ in where a weight comes from and where it goes."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..backends import PackedBackend, QuantBackend
from ..backends.packed import as_source
from ..dialects.adoption import adopt
from ..planning import Decision, Layer, Plan
from ..solvers.gptq import Hessian, Rounding
from ..support.cancel import check_cancel
from ..support.devices import on_device_or_cpu
from ..tensor import as_parameter, wrap
from .measure import check_finite, fitted_error, weight_error

WeightOf = Callable[[Layer, torch.device | None], Tensor]
"""A layer's weight, float or packed. It may be left where it is; the device is for any work that making it takes."""
InputsOf = Callable[[Layer], Hessian | None]
"""None for a layer that saw no input."""
NOT_COVERED = Hessian(torch.empty(0, 0, 0, device="cpu"), 0)
"""For a layer that the calibration was not meant for. It is packed as if there were no calibration."""


@dataclass(frozen=True)
class Outcome:
    error: float | None = None
    rounding: Rounding | None = None
    """What was made of the calibration, if there was one."""
    fallback: str = ""
    """Why the work moved to the CPU, if it did."""

    @property
    def note(self) -> str:
        return "; ".join(filter(None, (self.rounding, self.fallback)))


@dataclass(frozen=True)
class LayerResult:
    decision: Decision
    weight: Tensor
    """On the device that packed it."""
    outcome: Outcome


def _by_own_layer(backend: QuantBackend, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Another pack's backend makes whole layers."""
    layer = nn.Linear(values.shape[1], values.shape[0], bias=False, device="meta")
    layer.weight = as_parameter(values.to(dtype, copy=True))
    return adopt(backend.create_quantized_linear(layer, None, None).weight)


def _pack(
    decision: Decision, weight_of: WeightOf, inputs_of: InputsOf | None, measure: bool, device: torch.device
) -> tuple[Tensor, Outcome]:
    layer, backend = decision.layer, decision.backend
    assert backend is not None
    values = as_source(weight_of(layer, device), device)
    if measure:
        check_finite(layer.name, values)
    inputs_of = None if layer.is_table or (inputs_of and inputs_of(layer) is NOT_COVERED) else inputs_of
    if not isinstance(backend, PackedBackend):
        weight, rounding = _by_own_layer(backend, values, layer.dtype), Rounding.NOT_CALIBRATED if inputs_of else None
    elif inputs_of:
        packed, rounding = backend.config.pack_calibrated(values, layer.dtype, inputs_of(layer))
        weight = wrap(packed)
        if measure and backend.config.requires_calibration and (inputs := inputs_of(layer)):
            # Such a method drops most of the weight on purpose, so the weight's own error would say nothing.
            return weight, Outcome(fitted_error(values, weight, inputs), rounding)
    else:
        weight, rounding = wrap(backend.config.pack(values, layer.dtype)), None
    return weight, Outcome(weight_error(values, weight) if measure else None, rounding)


def run(
    plan: Plan, weight_of: WeightOf, inputs_of: InputsOf | None, device: torch.device | None, measure: bool = True
) -> Iterator[LayerResult]:
    """Pack one layer at each step, on the device or else on the CPU. A device of None means where the weight is.

    With `measure`, each weight is checked for NaN first, and its error is measured afterwards.
    """
    for decision in plan.work:
        if isinstance(decision.backend, PackedBackend) and decision.backend.config.requires_calibration:
            decision.backend.config.require_statistics(decision.layer.name, inputs_of and inputs_of(decision.layer))
    for decision in plan.work:
        check_cancel()
        job = functools.partial(_pack, decision, weight_of, inputs_of, measure)
        (weight, outcome), fallback = on_device_or_cpu(job, device or weight_of(decision.layer, None).device)
        yield LayerResult(decision, weight, replace(outcome, fallback=fallback))
