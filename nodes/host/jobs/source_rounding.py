"""Save a quantized model with its unrounded LoRAs, by rounding each of their layers once from the source."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quant_core.calibration import Calibration
from quant_core.errors import first_line, logger
from quant_core.pipeline.loop import run
from quant_core.planning import Layer, Plan
from quant_core.tensor import is_packed

from ..files.model_loading import load_lazily
from ..runtime.adapters import Patch, merged
from ..runtime.origin import RoundWith, origin_of
from .keys import is_merge
from .survey import PatcherSurvey, survey


def _is_derived(found: PatcherSurvey) -> bool:
    """Whether another node of this pack made the source, so that no loader can make it again."""
    return hasattr(found.patcher.model, "quant_core") and not found.origin.lazy_files


def _reloading(found: PatcherSurvey) -> Callable[[], Any]:
    """Gives the source's patcher back, or None if it is gone. It does not keep the float weights in memory."""
    alive, paths = weakref.ref(found.patcher), found.origin.paths
    if found.origin.lazy_files:
        return lambda: load_lazily(paths[0])[0]
    if _is_derived(found) or not found.patcher.cached_patcher_init:
        return alive
    load, arguments, *index = found.patcher.cached_patcher_init
    return lambda: alive() or (load(*arguments)[index[0]] if index else load(*arguments))


def _is_on_a_grid(found: PatcherSurvey, plan: Plan) -> bool:
    """Float weights from Dequantize Once would be rounded back to their old codes, without the LoRA."""
    return _is_derived(found) and not all(is_packed(found.modules[d.layer.name].weight) for d in plan.work)


def round_from_source_when_saved(
    result: Any,
    found: PatcherSurvey,
    plan: Plan,
    calibration: Calibration | None,
    digest_of: Callable[[PatcherSurvey], str | None],
    digest: str | None,
) -> None:
    """Note in the result's origin how to do that. `found` is the source's survey, and `digest_of` it is `digest`."""
    decisions = {found.keys[d.layer.name]: d for d in plan.work}
    origin = origin_of(result)
    lacks_calibration = calibration is None and bool(origin.calibrated.intersection(decisions))
    if lacks_calibration or digest is None or not decisions or _is_on_a_grid(found, plan):
        return
    reload, held = _reloading(found), {key: found.rounded_in(d.layer.name) for key, d in decisions.items()}
    counts = {key: len(patches) for key, patches in held.items() if patches}
    if any(is_merge(patch[1]) for patches in held.values() for patch in patches):
        # To hold a merge's patches would keep the other model in memory, so they are taken from the input if it lives.
        reload, held = weakref.ref(found.patcher), {}

    def surveyed_again() -> PatcherSurvey | None:
        try:
            if (loaded := reload()) is None:
                return None
            source = loaded.clone()
            source.patches = {key: (held or loaded.patches)[key][:count] for key, count in counts.items()}
            again = survey(source)
            return again if digest_of(again) == digest else None
        except Exception as error:  # A loader may raise anything, and the LoRAs can be saved without the source.
            logger.info("Quant Core: the source could not be loaded again (%s).", first_line(error))
            return None

    def open_source() -> RoundWith | None:
        if (again := surveyed_again()) is None:
            return None
        inputs_of = calibration.inputs_for(plan, again.unpatched) if calibration else None

        def weight_with(patches: Sequence[Patch], key: str, layer: Layer, device: torch.device | None) -> Tensor:
            return merged(key, again.unpatched(layer), [*again.rounded_in(layer.name), *patches], device)

        def round_with(key: str, patches: Sequence[Patch], device: torch.device) -> Tensor:
            one_layer = replace(plan, decisions=[decisions[key]])
            return next(run(one_layer, functools.partial(weight_with, patches, key), inputs_of, device)).weight

        return round_with

    result.model.quant_core = replace(origin, open_source=open_source, from_source=frozenset(decisions))
