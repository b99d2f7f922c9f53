"""Lets a save node merge a quantized model's LoRAs into the source weights, and quantize the sum only once."""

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


def _is_derived(surveyed: PatcherSurvey) -> bool:
    """Whether another node of this pack made the source, so that no loader can make it again."""
    return hasattr(surveyed.patcher.model, "quant_core") and not surveyed.origin.lazy_files


def _reloading(surveyed: PatcherSurvey) -> Callable[[], Any]:
    """Return a function that gets the source's patcher again, or None. It keeps no float weights in memory."""
    patcher_ref, paths = weakref.ref(surveyed.patcher), surveyed.origin.paths
    if surveyed.origin.lazy_files:
        return lambda: load_lazily(paths[0])[0]
    if _is_derived(surveyed) or not surveyed.patcher.cached_patcher_init:
        return patcher_ref
    load, arguments, *index = surveyed.patcher.cached_patcher_init
    return lambda: patcher_ref() or (load(*arguments)[index[0]] if index else load(*arguments))


def _was_dequantized(surveyed: PatcherSurvey, plan: Plan) -> bool:
    """Return whether the source's float weights come from Dequantize Once.

    Such weights would round back to their old codes, and the LoRA would be lost.
    """
    return _is_derived(surveyed) and not all(is_packed(surveyed.modules[d.layer.name].weight) for d in plan.work)


def round_from_source_when_saved(
    result: Any,
    surveyed: PatcherSurvey,
    plan: Plan,
    calibration: Calibration | None,
    digest_of: Callable[[PatcherSurvey], str | None],
    digest: str | None,
) -> None:
    """Give the result's origin a function that quantizes a layer from the source again, with further patches.

    `surveyed` is the source's survey, and `digest` is `digest_of(surveyed)`. A reloaded source must match it.
    """
    decisions = {surveyed.keys[d.layer.name]: d for d in plan.work}
    origin = origin_of(result)
    lacks_calibration = calibration is None and bool(origin.calibrated.intersection(decisions))
    if lacks_calibration or digest is None or not decisions or _was_dequantized(surveyed, plan):
        return
    reload, merged_patches = (
        _reloading(surveyed),
        {key: surveyed.rounded_in(d.layer.name) for key, d in decisions.items()},
    )
    counts = {key: len(patches) for key, patches in merged_patches.items() if patches}
    if any(is_merge(patch[1]) for patches in merged_patches.values() for patch in patches):
        # To hold a merge's patches would keep the other model in memory, so they are taken from the input if it lives.
        reload, merged_patches = weakref.ref(surveyed.patcher), {}

    def surveyed_again() -> PatcherSurvey | None:
        try:
            if (loaded := reload()) is None:
                return None
            source = loaded.clone()
            source.patches = {key: (merged_patches or loaded.patches)[key][:count] for key, count in counts.items()}
            reloaded = survey(source)
            return reloaded if digest_of(reloaded) == digest else None
        except Exception as error:  # A loader may raise anything, and the LoRAs can be saved without the source.
            logger.info("Quant Core: the source could not be loaded again (%s).", first_line(error))
            return None

    def open_source() -> RoundWith | None:
        if (reloaded := surveyed_again()) is None:
            return None
        inputs_of = calibration.inputs_for(plan, reloaded.unpatched) if calibration else None

        def weight_with(patches: Sequence[Patch], key: str, layer: Layer, device: torch.device | None) -> Tensor:
            return merged(key, reloaded.unpatched(layer), [*reloaded.rounded_in(layer.name), *patches], device)

        def round_with(key: str, patches: Sequence[Patch], device: torch.device) -> Tensor:
            one_layer = replace(plan, decisions=[decisions[key]])
            return next(run(one_layer, functools.partial(weight_with, patches, key), inputs_of, device)).weight

        return round_with

    result.model.quant_core = replace(origin, open_source=open_source, from_source=frozenset(decisions))
