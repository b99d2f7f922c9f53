"""Measures what Auto Quantize reports about its result: the output error and the spare memory."""

import contextlib
import logging
import math
import uuid
import weakref
from dataclasses import asdict
from typing import Any

from quant_core.errors import first_line
from quant_core.kernels.measurements import device_name
from quant_core.pipeline.report import Report
from quant_core.pipeline.run_details import AutoDetails, CalibrationScope, NodeRun, OutputError, ReferenceErrors
from quant_core.planning import Rule
from quant_core.planning.formats import INT8

from ...files.store import ResultStores
from ...progress import announce
from ...runtime.model_facts import compute_dtype
from ..keys import key_of
from ..packing import QuantizedWeights
from .baselines import Baseline
from .copies import with_copy, with_runnable
from .job import Job
from .signature import has_code_patches

_MOST_CACHED_ERRORS = 32
_patcher_ids: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def _baseline(job: Job, with_seed: bool) -> tuple[Baseline, str, bool, float | None]:
    """Run the source to get a baseline.

    Also return a description of the prompts, whether a copy ran in the source's place, and another seed's error.
    """

    def run(reference: Any) -> tuple[Baseline, str, bool, float | None]:
        baseline, data = job.work_estimate.runner.baseline(reference)
        return baseline, data, reference is not source, baseline.another_seed(reference) if with_seed else None

    # A GPU reads the source from its file as needed. Apple's GPU needs the whole model in memory, and so does a CPU if
    # there is a LoRA.
    source = job.source.patcher
    needs_memory = not job.work_estimate.memory.is_card and (bool(source.patches) or source.load_device.type != "cpu")
    return with_runnable(job, run) if needs_memory else run(source)


def _stock_error(job: Job, baseline: Baseline, report: Report) -> tuple[float, str] | None:
    """Return the error of ComfyUI's own quantization, NVFP4 or int8 whichever is nearer in size, and its name."""
    is_small = (report.packed_bits() or 8) < 6.25
    rule, name = (Rule("comfy_kitchen_nvfp4"), "NVFP4 (4.5 bits)") if is_small else (INT8, "int8")
    tables = {decision.layer.name for decision in job.layer_choices.base.decisions if decision.layer.is_table}
    plan = job.layer_choices.plan({layer: INT8 if layer in tables else rule for layer in job.layer_choices.choices})
    if not ResultStores(None).has_room_for(job.source.model.size_under(plan)):
        return None
    announce("Measuring the error of ComfyUI's own quantization, for comparison")
    return with_copy(job, plan, baseline.measure).error, name


def _conditions(job: Job) -> str | None:
    """Return a key for everything besides the cached weights that affects the result's error."""
    patcher = job.source.patcher
    # Another node's code has no digest, so an error that is measured with it holds only for this patcher object.
    code = _patcher_ids.setdefault(patcher, uuid.uuid4().hex) if has_code_patches(patcher) else None
    data = None if job.calibrates else job.signature  # With its own calibration, the entry implies the data.
    machine = [device_name(patcher.load_device), compute_dtype(patcher)]
    return key_of(sorted(patcher.patches.items()), code, job.request.runner.conditions(), data, machine)


def _measure(job: Job, result: Any, report: Report, notes: dict[str, Any], auto: AutoDetails) -> None:
    """Fill the errors into `auto`. The entry's notes cache one error for each set of conditions."""
    key, errors, other = _conditions(job), notes["errors"], job.request.compare_with
    auto.error = OutputError(**errors[key]) if key in errors else None
    auto.scale = ReferenceErrors(**notes["scale"]) if notes.get("scale") else None
    if auto.error and other is None:
        return
    announce("Measuring the output's error")
    baseline, data, on_copy, another_seed = _baseline(job, with_seed="scale" not in notes)
    own = baseline.measure(result)
    if not math.isfinite(own.error):
        raise FloatingPointError("the output holds NaN. Check that the model works in a sampler before this node")
    auto.error = OutputError(own.error, data, on_copy)
    if key:
        notes["errors"] = dict([*errors.items(), (key, asdict(auto.error))][-_MOST_CACHED_ERRORS:])
    if "scale" not in notes:
        stock = _stock_error(job, baseline, report)
        auto.scale = ReferenceErrors(own.error, *stock, another_seed) if stock and math.isfinite(stock[0]) else None
        notes["scale"] = asdict(auto.scale) if auto.scale else None
    if other is not None:
        announce("Measuring the model in compare_with")
        theirs = baseline.measure(other)
        if not math.isfinite(theirs.error):
            raise FloatingPointError("the model in compare_with gives NaN")
        auto.comparison = own, theirs


def summary(job: Job, run: NodeRun, result: Any, report: Report, weights: QuantizedWeights) -> AutoDetails:
    request, memory, calibration_notes = job.request, job.work_estimate.memory, weights.notes["calibration"]
    embedder = job.source.embedder
    auto = AutoDetails(
        run=run,
        on_card=memory.is_card,
        spare=memory.weights - report.size,
        default=job.default,
        stayed_fp8=any(layer.is_fp8 for layer in job.source.model.layers if layer.name in job.source.may_stay),
        coarse=job.source.coarse,
        adapters=len(result.patches),
        calibrated_on=calibration_notes["data"]
        if calibration_notes
        else "the calibration that is connected"
        if request.calibration
        else "",
        swept=sum(map(embedder.modulation.includes, weights.outcomes)) if embedder else 0,
        scope=CalibrationScope(**calibration_notes["scope"]) if calibration_notes else None,
    )
    if job.signature and weights.outcomes:
        try:
            _measure(job, result, report, weights.notes, auto)
        except Exception as failure:  # The model is finished, and is worth having without these figures.
            logging.exception("Quant Core: a measurement failed.")
            auto.error_failure = first_line(failure)
        finally:
            with contextlib.suppress(OSError):
                if weights.entry:
                    weights.entry.save()
    elif request.compare_with is not None:
        report.warnings.append(
            "the model in compare_with was not measured. To compare the two, connect clip, and give model one that "
            "still needs quantizing."
        )
    if auto.comparison and bool(job.source.patcher.patches) != bool(request.compare_with.patches):
        report.warnings.append(
            "only one of model and compare_with has LoRAs, so the comparison includes the effect of the LoRAs. Give "
            "both the same LoRAs."
        )
    return auto
