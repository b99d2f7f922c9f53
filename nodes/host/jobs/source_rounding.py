"""Save a quantized model with its unrounded LoRAs, by rounding each of their layers once from the source."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quant_core.calibration import Calibration
from quant_core.errors import QuantError, first_line
from quant_core.pipeline.loop import run
from quant_core.planning import Layer, Plan

from ..runtime.adapters import Patch, merged
from ..runtime.origin import RoundWith, origin_of
from .keys import is_merge
from .survey import Survey, survey

_REMEDY = "Run the workflow again from its loader, and then save."


def _reloading(patcher: Any) -> Callable[[], Any]:
    """Gives the patcher back without keeping its float weights in memory, if its loader can load it again."""
    if not patcher.cached_patcher_init:
        return lambda: patcher
    alive, (load, arguments, *index) = weakref.ref(patcher), patcher.cached_patcher_init

    def reload() -> Any:
        try:
            return alive() or (load(*arguments)[index[0]] if index else load(*arguments))
        except Exception as error:
            raise QuantError(
                f"The source is needed to save the LoRAs, and did not load ({first_line(error)}). {_REMEDY}"
            ) from error

    return reload


def round_from_source_when_saved(
    result: Any, found: Survey, plan: Plan, weights_key: str | None, calibration: Calibration | None
) -> None:
    """Note in the result's origin how to do that. `found` is the source's survey, and `weights_key` its digest."""
    decisions = {found.keys[decision.layer.name]: decision for decision in plan.work}
    rounded_in = {key: found.rounded_in(decision.layer.name) for key, decision in decisions.items()}
    source, origin = _reloading(found.patcher), origin_of(result)
    if any(is_merge(patch[1]) for patches in rounded_in.values() for patch in patches):
        # To hold a merge's patches would keep the other model in memory, so they are taken from the input if it lives.
        source, rounded_in = weakref.ref(found.patcher), {}
    lacks_calibration = calibration is None and bool(origin.calibrated.intersection(decisions))

    def open_source() -> RoundWith:
        if lacks_calibration:
            raise QuantError(
                "To save the LoRAs, the layers have to be rounded again, and their calibration is no longer in the "
                "cache. Turn recalibrate on in Auto Quantize for one run."
            )
        if (patcher := source()) is None:
            raise QuantError(f"The merged source is needed to save the LoRAs, and has left memory. {_REMEDY}")
        again = survey(patcher, keep_adapters=True)
        if again.weights_key() != weights_key:
            raise QuantError(f"The source is needed to save the LoRAs, and its file has changed. {_REMEDY}")
        inputs_of = calibration.inputs_for(plan, again.unpatched) if calibration else None

        def weight_with(patches: Sequence[Patch], key: str, layer: Layer, device: torch.device | None) -> Tensor:
            return merged(
                key, again.unpatched(layer), [*rounded_in.get(key, again.rounded_in(layer.name)), *patches], device
            )

        def round_with(key: str, patches: Sequence[Patch], device: torch.device) -> Tensor:
            one_layer = replace(plan, decisions=[decisions[key]])
            return next(run(one_layer, functools.partial(weight_with, patches, key), inputs_of, device)).weight

        return round_with

    result.model.quant_core = replace(origin, open_source=open_source, from_source=frozenset(decisions))
