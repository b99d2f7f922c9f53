"""What Auto Quantize reports about its result: the output's error, the room that is left, and the kernels."""

import contextlib
import gc
import logging
import math
import time
import uuid
import weakref
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

import comfy.model_management

from quant_core.backends import PackedBackend
from quant_core.errors import first_line
from quant_core.kernels.measurements import device_name
from quant_core.pipeline.history import Automatic, OutputError, Run, Scope
from quant_core.pipeline.report import Report
from quant_core.planning.automatic import auto_menu, without_data
from quant_core.planning.guidance import Speed, guidance
from quant_core.registry import QUANT_METHODS, build_backend, full_name

from ...files.store import Results
from ...progress import announce
from ...runtime.model import component_of, compute_dtype
from ..keys import key_of
from ..packing import Weights, pack
from ..quantize import attach
from ..survey import survey
from .job import Job
from .signature import has_code_patches

T = TypeVar("T")
_ERRORS_KEPT = 32
_tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def with_runnable(job: Job, work: Callable[[Any], T]) -> T:
    """Do the work on the source or, if that is too large to run, on a temporary quantized copy of it."""
    source, results = job.source, Results(None)
    if not job.work.copy_size:
        return work(source.patcher)
    announce("Making a smaller copy to run")
    menu = auto_menu(source.model, (), job.offer, source.may_stay, False, False)
    chosen = without_data(menu).allocate(job.work.copy_size)
    plan, device = menu.plan({name: choice.rule for name, choice in chosen.items()}), source.patcher.load_device
    found = survey(source.patcher, source.keeps_adapters)
    weights = pack(found, plan, None, device, results, None, time.time())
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


def _measure(job: Job, result: Any) -> OutputError:
    announce("Measuring the output's error")
    source, subject = job.source.patcher, job.work.subject
    # A card streams the source from its file. Apple's GPU needs all of it in memory, and so does a CPU for a LoRA.
    needs_memory = not job.work.room.is_card and (bool(source.patches) or source.load_device.type != "cpu")
    on_copy = needs_memory and job.work.copy_size > 0
    value, data = (
        with_runnable(job, lambda copy: subject.error(copy, result)) if on_copy else subject.error(source, result)
    )
    if not math.isfinite(value):
        raise FloatingPointError("the output holds NaN. Check that the model works in a sampler before this node")
    return OutputError(value, data, on_copy)


def _output_error(job: Job, result: Any, weights: Weights) -> OutputError:
    """The entry keeps a measurement for each set of patches that its weights have been returned with."""
    patcher, errors = job.source.patcher, weights.notes["errors"]
    # Another node's code cannot be told from similar code, so a figure then holds only for this very patcher.
    code = _tokens.setdefault(patcher, uuid.uuid4().hex) if has_code_patches(patcher) else None
    data = None if job.calibrates else job.signature  # With its own calibration, the entry implies the data.
    machine = [device_name(patcher.load_device), compute_dtype(patcher)]
    key = key_of(sorted(patcher.patches.items()), code, job.request.subject.conditions(), data, machine)
    if key in errors:
        return OutputError(**errors[key])
    error = _measure(job, result)
    if key and weights.entry:
        weights.entry.notes["errors"] = dict([*errors.items(), (key, asdict(error))][-_ERRORS_KEPT:])
        with contextlib.suppress(OSError):
            weights.entry.save()
    return error


def _fast_share(job: Job, result: Any, report: Report) -> float:
    if component_of(result).float_activations:
        return 0.0
    device, fast = result.load_device, 0
    as_they_came = {
        x.name: "fp8" if x.is_fp8 else "int8" for x in job.source.model.layers if x.name in job.source.may_stay
    }
    methods = {row.name: row.method for row in report.packed}
    for row in (row for row in report.packed if row.error is None and row.name in as_they_came):
        methods[row.name] = full_name(as_they_came[row.name])
    known = {method for method in methods.values() if method in QUANT_METHODS}
    backends = {name: build_backend(name, {}) for name in known if guidance(name, device).state is Speed.FAST}
    for row in report.packed:
        backend = backends.get(methods[row.name])
        if isinstance(backend, PackedBackend) and (device.type == "cpu" or not backend.config.drawback(row.shape[1])):
            fast += math.prod(row.shape)
    return fast / max(1, sum(math.prod(row.shape) for row in report.packed))


def summary(job: Job, run: Run, result: Any, report: Report, weights: Weights) -> Automatic:
    request, room, made = job.request, job.work.room, weights.notes["calibration"]
    auto = Automatic(
        run=run,
        on_card=room.is_card,
        spare=room.weights - report.size,
        default=job.default,
        stayed_fp8=any(layer.is_fp8 for layer in job.source.model.layers if layer.name in job.source.may_stay),
        fast_share=_fast_share(job, result, report),
        coarse=job.source.coarse,
        adapters=len(result.patches),
        calibrated_on=made["data"] if made else "the calibration that is connected" if request.calibration else "",
        scope=Scope(**made["scope"]) if made else None,
    )
    if job.signature and weights.outcomes:
        try:
            auto.error = _output_error(job, result, weights)
        except Exception as failure:  # The model is finished, and is worth having without this figure.
            logging.exception("Quant Core: the output's error could not be measured.")
            auto.error_failure = first_line(failure)
    return auto
