"""Temporary quantized copies of the source model.

One kind runs in place of a source that is too large. Another shows the error of ComfyUI's own quantization.
"""

import contextlib
import gc
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import comfy.model_management

from quant_core.planning import Plan, Rule
from quant_core.planning.allocation import Choice
from quant_core.planning.automatic import auto_menu, without_data

from ...files.store import ResultStores
from ...progress import announce
from ..packing import pack
from ..quantize import attach, make_room
from ..survey import survey
from .job import Job

T = TypeVar("T")


def with_copy(job: Job, plan: Plan, action: Callable[[Any], T]) -> T:
    """Call `action` on a copy of the source that this plan quantizes without a calibration, then delete the copy."""
    patcher, device = job.source.patcher, job.source.patcher.load_device
    make_room(patcher, device)
    surveyed = survey(patcher, job.source.keeps_adapters)
    weights = pack(surveyed, plan, None, device, ResultStores(None), None, time.time())
    copy, entry = attach(surveyed, plan, weights, device)[0], weights.entry
    del surveyed, weights
    try:
        return action(copy)
    finally:
        comfy.model_management.unload_model_and_clones(copy, all_devices=True)
        del copy
        gc.collect()  # Windows deletes no file that is still mapped.
        with contextlib.suppress(OSError):
            if entry:
                entry.retire()
                entry.delete()


def rules_of(chosen: Mapping[str, Choice]) -> dict[str, Rule]:
    return {name: choice.rule for name, choice in chosen.items()}


def with_runnable(job: Job, action: Callable[[Any], T]) -> T:
    """Call `action` on the source or, if that is too large to run, on a smaller copy of it."""
    if not job.work_estimate.copy_size:
        return action(job.source.patcher)
    announce("Making a temporary smaller copy, because the original model is too large to run")
    layer_choices = without_data(
        auto_menu(job.source.model, (), job.offered_formats, job.source.may_stay, False, False)
    )
    return with_copy(job, layer_choices.plan(rules_of(layer_choices.allocate(job.work_estimate.copy_size))), action)
