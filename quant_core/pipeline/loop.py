"""The loop that quantizes a plan's layers. Its callers differ only in where weights come from and go to."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..backends import PackedBackend, QuantBackend
from ..backends.packed import as_source
from ..dialects.adoption import adopt
from ..planning import Decision, Layer, Plan
from ..solvers.hessians import Hessian, Rounding
from ..support.cancel import check_cancel
from ..support.devices import on_device_or_cpu
from ..tensor import as_parameter, wrap
from .measure import check_finite, fitted_error, weight_error

WeightOf = Callable[[Layer, torch.device | None], Tensor]
"""A function that returns a layer's float or packed weight, on any device. It may compute on the given one."""
InputsOf = Callable[[Layer], Hessian | None]
"""A function that returns the Hessian of a layer's inputs, or None for a layer that saw no input."""
NOT_COVERED = Hessian(torch.empty(0, 0, 0, device="cpu"), 0)
"""Marks a layer that the calibration was not meant for. It is quantized as if there were no calibration."""


@dataclass(frozen=True)
class Outcome:
    """What happened when one layer was quantized."""

    error: float | None = None
    """The relative error, if it was measured."""
    rounding: Rounding | None = None
    """How the calibration was used, if there was one."""
    fallback: str = ""
    """Why the work moved to the CPU, if it did."""

    @property
    def note(self) -> str:
        return "; ".join(filter(None, (self.rounding, self.fallback)))


@dataclass(frozen=True)
class LayerResult:
    decision: Decision
    weight: Tensor
    """The quantized weight, on the device that computed it."""
    outcome: Outcome


def _by_own_layer(backend: QuantBackend, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Quantize with another pack's backend, which makes whole layers rather than weights."""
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
    """Quantize and yield one layer at a time, on the device or, if that fails, on the CPU.

    A device of None means where the weight is. With `measure`, each weight is checked for NaN first, and its error is
    measured afterwards.
    """
    for decision in plan.work:
        if isinstance(decision.backend, PackedBackend) and decision.backend.config.requires_calibration:
            decision.backend.config.require_statistics(
                decision.layer.name, inputs_of(decision.layer) if inputs_of else None
            )
    for decision in plan.work:
        check_cancel()
        job = functools.partial(_pack, decision, weight_of, inputs_of, measure)
        (weight, outcome), fallback = on_device_or_cpu(job, device or weight_of(decision.layer, None).device)
        yield LayerResult(decision, weight, replace(outcome, fallback=fallback))
