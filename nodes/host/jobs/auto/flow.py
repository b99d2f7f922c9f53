"""Auto Quantize: describe the model, calibrate, plan, quantize, and report."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from comfy_execution.graph_utils import ExecutionBlocker

from quant_core.calibration import Calibration, Recorder
from quant_core.calibration.effect import Effects
from quant_core.pipeline.history import Estimate, Redo
from quant_core.pipeline.report import Report
from quant_core.pipeline.wording import estimate_text
from quant_core.planning import Rule
from quant_core.planning.allocation import too_small
from quant_core.planning.automatic import choose, without_data

from ...progress import announce, progress
from ..calibrate import keep_calibration, mapped_calibration
from ..packing import Weights, pack
from ..quantize import attach, make_room
from ..source_rounding import round_from_source_when_saved
from ..survey import require_unchanged, survey
from .estimate import claim_ram
from .job import Job, Request, describe_job, rules_in
from .measuring import summary, with_runnable

_NOT_CALIBRATED = "Auto Quantize made no calibration. Connect clip to it, and give it a model that it has to change."
_EVICTED = "This result's calibration is no longer in the cache. Turn recalibrate on for one run."


def auto_quantize(request: Request) -> tuple[Any, Report, Any]:
    """The quantized patcher, its report, and its calibration."""
    with progress(0):
        announce("Reading the model")
        job = describe_job(request)
        estimate, redone, calibrated_now = None, None, False
        with job.results.locked(job.source.key):
            calibration, made = _stored_calibration(job)
            if entry := job.results.find("model", job.result_key, job.takes_result):
                weights = Weights.mapped_from(entry)
            else:
                calibrated_now = job.calibrates and calibration is None
                estimate = job.work.checked(calibrated_now, job.results.has_room_for(job.budget))
                claim_ram(estimate.ram)
                if calibrated_now:
                    calibration, made, redone = _calibrate(job, estimate)
                started = time.time()
                chosen, warnings = _plan(job, calibration, estimate)
                notes = {"calibration": made, "warnings": warnings, "budget": job.budget}
                weights = _quantize(job, chosen, calibration, estimate, started, notes)
        found, plan = survey(request.subject.patcher, job.source.keeps_adapters), job.menu.plan(rules_in(weights.notes))
        result, report = attach(found, plan, weights, found.patcher.load_device)
        if 0 < request.size < report.size:  # LoRAs that lie beside layers which stayed as they were.
            raise too_small(request.size, report.size)
        if result.patches:
            round_from_source_when_saved(result, found, plan, job.source.weights_key, calibration)
        del found  # Its modules would hold on to whatever ComfyUI moves while the models run.
        report.storage, report.warnings[:0] = (
            job.results.storage,
            [*request.subject.warnings(), *weights.notes["warnings"]],
        )
        report.auto = replace(
            summary(job, result, report, weights), estimate=estimate, redone=redone, calibrated_now=calibrated_now
        )
    announce("Done")
    return result, report, calibration or ExecutionBlocker(_EVICTED if job.calibrates else _NOT_CALIBRATED)


def _say(estimate: Estimate, stage: str) -> None:
    announce(f"{stage} (in all: {estimate_text(estimate)})")


def _stored_calibration(job: Job) -> tuple[Calibration | None, dict[str, Any] | None]:
    """The calibration that is connected or stored, with the notes on how a stored one was made."""
    if job.calibrates and (
        entry := job.results.find("calibration", job.calibration_key, lambda n: not job.objection(n))
    ):
        return mapped_calibration(entry), entry.notes["calibration"]
    return job.request.calibration, None


def _calibrate(job: Job, estimate: Estimate) -> tuple[Calibration, dict[str, Any], Redo | None]:
    """A new calibration, the notes on how it was made, and why an earlier one did not serve."""
    source, subject, scope, started = job.source, job.work.subject, job.work.scope, time.time()

    def record(model: Any) -> Calibration:
        steps = 0 if model.is_clip else scope.runs * subject.workload().calls
        recorder = Recorder(source.blank, None, scope.memory, steps)
        made, data = subject.record(model, recorder, scope.runs, lambda text: _say(estimate, f"Calibrating: {text}"))
        return replace(made, origin=data)

    calibration = with_runnable(job, record)
    require_unchanged(source.patcher, source.weights_key)
    key, earlier = job.calibration_key, job.results.entries()
    earlier = [entry for entry in earlier if key and (entry.notes.get("calibration") or {}).get("key") == key]
    causes = [job.objection(entry.notes) for entry in earlier]
    made = {"key": key, "data": calibration.origin, "scope": asdict(scope), "signature": job.signature}
    calibration = keep_calibration(calibration, job.results, key, source.name, started, {"calibration": made})
    for entry, cause in zip(earlier, causes, strict=True):
        if cause in (Redo.ASKED, Redo.EFFORT, Redo.RAM, Redo.TIME):  # The new one replaces it, and its results.
            with contextlib.suppress(OSError):
                entry.retire()
    return calibration, made, next(filter(None, causes), None)


def _plan(job: Job, calibration: Calibration | None, estimate: Estimate) -> tuple[dict[str, Rule], list[str]]:
    """The rule for each free layer, and warnings."""
    _say(estimate, "Choosing each layer's format")
    warnings = list(calibration.warnings if calibration else ())
    applied = calibration and calibration.applied_to(job.source.blank)
    if applied and any(record.probes for record in applied.layers.values()):
        effects = Effects(applied, job.menu.choices, job.source.patcher.load_device)
        with progress(len(job.menu.choices)) as advance:
            menu = job.menu.weighed(effects, lambda share: advance())
        warnings += effects.warnings
    else:
        menu = without_data(job.menu)
        if calibration:
            warnings.append("the calibration holds no measure of the layers' effect, so they all count alike.")
    chosen = choose(menu, job.budget, job.timing)
    return {name: choice.rule for name, choice in chosen.items()}, warnings


def _quantize(
    job: Job,
    chosen: Mapping[str, Rule],
    calibration: Calibration | None,
    estimate: Estimate,
    started: float,
    notes: Mapping[str, Any],
) -> Weights:
    _say(estimate, "Quantizing the layers")
    patcher, plan = job.source.patcher, {name: [rule.method, dict(rule.options)] for name, rule in chosen.items()}
    make_room(patcher, patcher.load_device)
    found, notes = survey(patcher, job.source.keeps_adapters), {**notes, "plan": plan, "errors": {}}
    return pack(
        found, job.menu.plan(chosen), calibration, patcher.load_device, job.results, job.result_key, started, notes
    )
