"""The main steps of Auto Quantize: describe the model, calibrate, plan, quantize and report."""

import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from comfy_execution.graph_utils import ExecutionBlocker

from quant_core.calibration import Calibration, Recorder
from quant_core.calibration.sweep import with_sweep
from quant_core.pipeline.report import Report
from quant_core.pipeline.run_details import NodeRun, RecalibrationReason
from quant_core.planning import Rule
from quant_core.planning.allocation import too_small
from quant_core.store.entry import Entry
from quant_core.support.vocabulary import with_inputs

from ...progress import announce, progress
from ..calibrate import keep_calibration, mapped_calibration
from ..packing import QuantizedWeights, pack
from ..quantize import attach, make_room
from ..source_rounding import round_from_source_when_saved
from ..survey import PatcherSurvey, require_unchanged, survey
from .choosing import choose_rules
from .copies import with_runnable
from .estimate import claim_ram
from .job import AutoRequest, Job, describe_job, rules_in
from .measuring import summary
from .stages import countdown, previews, show_plan

_NOT_CALIBRATED = (
    "Auto Quantize made no calibration, because the model was not run or needed no quantizing. Connect clip to Auto "
    "Quantize, and give it a model that is not quantized yet."
)
_IMPROVEMENTS = (RecalibrationReason.EFFORT, RecalibrationReason.RAM, RecalibrationReason.TIME)
_EVICTED = "This result's calibration is no longer in the cache. Turn recalibrate on for one run."


@with_inputs("size_gb")
def auto_quantize(request: AutoRequest) -> tuple[Any, Report, Any]:
    """Return the quantized patcher, its report, and its calibration."""
    with progress(0):
        announce("Reading the model")
        job, run = describe_job(request), NodeRun()
        with job.results.locked(job.source.key):
            calibration, calibration_notes = _stored_calibration(job)
            if entry := job.results.find("model", job.result_key, job.can_reuse_result):
                announce("Loading the cached result")
                weights = QuantizedWeights.mapped_from(entry)
            else:
                run, outdated = _prepare(job, calibration)
                title = show_plan(job, run.estimate)
                if run.calibrated:
                    calibration, calibration_notes = _calibrate(job, title)
                started = time.time()
                announce(f"Choosing each layer's format. {title}.")
                chosen, warnings = choose_rules(job, swept := job.swept(calibration))
                notes = {"calibration": calibration_notes, "warnings": warnings}
                weights = _quantize(job, title, chosen, swept, started, notes)
                job.results.discard(outdated)
        result, report = _attach(job, weights, job.swept(calibration))
        report.auto = summary(job, run, result, report, weights)
    announce("Done")
    return result, report, calibration or ExecutionBlocker(_EVICTED if job.calibrates else _NOT_CALIBRATED)


def _stored_calibration(job: Job) -> tuple[Calibration | None, dict[str, Any] | None]:
    """Return the connected or cached calibration, if any, and the notes on how a cached one was made."""
    if job.calibrates and (
        entry := job.results.find(
            "calibration", job.calibration_key, lambda notes: not job.reason_to_recalibrate(notes)
        )
    ):
        return mapped_calibration(entry), entry.notes["calibration"]
    return job.request.calibration, None


def _prepare(job: Job, calibration: Calibration | None) -> tuple[NodeRun, list[Entry]]:
    """Refuse work that cannot be done. Return what this run will do, and the cache entries that it replaces."""
    calibrates, key = job.calibrates and calibration is None, job.calibration_key
    estimate = job.work_estimate.checked(calibrates, job.results.has_room_for(job.budget))
    claim_ram(estimate.ram)
    earlier = [
        entry for entry in job.results.entries() if key and (entry.notes.get("calibration") or {}).get("key") == key
    ]
    causes = {entry: cause for entry in earlier if calibrates and (cause := job.reason_to_recalibrate(entry.notes))}
    # An entry that was made under other conditions may be needed again. One that is merely worse will not be.
    replaced = [job.results.full_key(own) for own in (key, job.result_key)]
    outdated = [
        e
        for e, cause in causes.items()
        if cause is RecalibrationReason.ASKED or (cause in _IMPROVEMENTS and e.key in replaced)
    ]
    return NodeRun(calibrates, next(iter(causes.values()), None), estimate), outdated


def _calibrate(job: Job, title: str) -> tuple[Calibration, dict[str, Any]]:
    """Make and cache a new calibration. Return it with the notes on how it was made."""
    source, runner, scope, started = job.source, job.work_estimate.runner, job.work_estimate.scope, time.time()

    def record(model: Any) -> Calibration:
        steps = 0 if model.is_clip else scope.runs * runner.workload().calls
        recorder = Recorder(source.blank, None, scope.memory, steps)
        show = countdown(
            "Calibrating", title, job.work_estimate.calibrating.seconds, job.work_estimate.quantizing.seconds
        )
        with previews():
            recorded, data = runner.record(model, recorder, scope.runs, show)
        return replace(recorded, origin=data)

    pooled, key = runner.pooled_outputs(), job.calibration_key
    calibration = with_sweep(with_runnable(job, record), source.embedder, pooled)
    require_unchanged(source.patcher, source.weights_key)
    calibration_notes = {"key": key, "data": calibration.origin, "scope": asdict(scope), "signature": job.signature}
    return keep_calibration(
        calibration, job.results, key, source.name, started, {"calibration": calibration_notes}
    ), calibration_notes


def _quantize(
    job: Job,
    title: str,
    chosen: Mapping[str, Rule],
    calibration: Calibration | None,
    started: float,
    notes: Mapping[str, Any],
) -> QuantizedWeights:
    show = countdown("Quantizing", title, job.work_estimate.quantizing.seconds, 0)
    patcher = job.source.patcher
    device = patcher.load_device
    make_room(patcher, device)
    surveyed = survey(patcher, job.source.keeps_adapters)
    saved_plan = {name: [rule.method, dict(rule.options)] for name, rule in chosen.items()}
    notes = {**notes, "plan": saved_plan, "budget": job.budget, "errors": {}}
    return pack(
        surveyed, job.layer_choices.plan(chosen), calibration, device, job.results, job.result_key, started, notes, show
    )


def _attach(job: Job, weights: QuantizedWeights, calibration: Calibration | None) -> tuple[Any, Report]:
    request, surveyed = job.request, survey(job.source.patcher, job.source.keeps_adapters)
    plan = job.layer_choices.plan(rules_in(weights.notes))
    result, report = attach(surveyed, plan, weights, surveyed.patcher.load_device)
    if 0 < request.size < report.size:  # The LoRAs on layers that were quantized already can add to the size.
        raise too_small(request.size, report.size)
    round_from_source_when_saved(result, surveyed, plan, calibration, PatcherSurvey.weights_key, job.source.weights_key)
    report.storage = job.results.storage
    report.warnings[:0] = [*request.runner.warnings(), *weights.notes["warnings"]]
    return result, report
