"""Temporary quantized copies of the source: one to run in its place, and one in ComfyUI's own rounding."""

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


def with_copy(job: Job, plan: Plan, work: Callable[[Any], T]) -> T:
    """Do the work on a copy of the source that this plan rounds without data, and then delete the copy."""
    patcher, device = job.source.patcher, job.source.patcher.load_device
    make_room(patcher, device)
    found = survey(patcher, job.source.keeps_adapters)
    weights = pack(found, plan, None, device, ResultStores(None), None, time.time())
    copy, entry = attach(found, plan, weights, device)[0], weights.entry
    del found, weights
    try:
        return work(copy)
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


def with_runnable(job: Job, work: Callable[[Any], T]) -> T:
    """Do the work on the source or, if that is too large to run, on a smaller copy of it."""
    if not job.work.copy_size:
        return work(job.source.patcher)
    announce("Making a smaller copy to run")
    menu = without_data(auto_menu(job.source.model, (), job.offer, job.source.may_stay, False, False))
    return with_copy(job, menu.plan(rules_of(menu.allocate(job.work.copy_size))), work)
