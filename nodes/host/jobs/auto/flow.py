"""The stages of Auto Quantize. Each finished one is kept, and is found again by the inputs alone.

So what was scaled down for lack of memory or time is not done again when a little more or less is free.
"""

import contextlib
import functools
import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import comfy.model_management

from quant_core.calibration import Calibration, Recorder
from quant_core.checkpoints.cache import Cache
from quant_core.errors import QuantError, format_size, some
from quant_core.fitting.automatic import Planner
from quant_core.fitting.fit import too_small
from quant_core.fitting.formats import offer
from quant_core.pipeline.loop import InputsOf, WeightOf
from quant_core.pipeline.report import Report
from quant_core.planning import Plan, Rule
from quant_core.planning.plan import KEEP
from quant_core.support.devices import OutOfRam, is_out_of_memory

from ...detection import has_format_of
from ...files.store import default_cache, note_job, temp_store
from ...progress import announce, progress
from ..calibrate import calibration_job
from ..packing import Statistics
from ..quantize import quantize_by
from .estimate import Estimate, Room, estimate
from .source import Source
from .subjects import Subject
from .summary import Summary, headline

_WITHOUT_DATA = (
    "Rounded without data. Connect clip, and it calibrates: on small trained models that took a third to two thirds "
    "off the output's error at the same size. It also measures that error, and allows 3.5 bits in place of 4.5."
)


class _NotPacked(Exception):
    pass


@dataclass(frozen=True)
class _OnlyDigest:
    """Stands for a calibration while its packed result is looked for. That may outlast the calibration in the cache."""

    known: str

    def digest(self) -> str:
        return self.known

    def inputs_for(self, plan: Plan, weight_of: WeightOf) -> InputsOf:
        raise _NotPacked


@dataclass(frozen=True)
class Request:
    subject: Subject
    size: int
    """0 for what the device has room for."""
    rules: Sequence[Rule] = ()
    calibration: Calibration | None = None
    cache: Cache | None = None
    stock_formats_only: bool = False


class _Stages:
    def __init__(self, request: Request) -> None:
        self.request, self.subject, self.cache = request, request.subject, request.cache or default_cache()
        self.patcher, self.given, only_stock = self.subject.patcher, request.calibration, request.stock_formats_only
        self.source = source = Source.of(self.patcher)
        self.room = Room.of(source, self.subject)
        offered = offer(self.patcher.load_device, has_format_of if only_stock else None)
        is_calibrated = self.given is not None or self.subject.can_run
        self.planner = Planner(source.model, source.settled, request.rules, offered, is_calibrated, not only_stock)
        self.floor, smallest, int8_size = self.planner.floor, self.planner.smallest, self.planner.int8_size
        if 0 < request.size < smallest:
            raise QuantError(f"{too_small(request.size, smallest)} {self._way_down()}".rstrip())
        self.budget = min(int8_size, request.size or max(self.floor, self.room.weights))
        self.measures = is_calibrated and smallest < self.budget < int8_size
        draft, self.size = self.planner.choose(self.budget)
        has_work = any(rule.method != KEEP for rule in (*request.rules, *(c.rule for c in draft.values())))
        self.runs = self.subject.can_run and has_work
        data = self.given and [self.given.digest(), [(r.sensitivity, r.probes) for r in self.given.layers.values()]]
        self.data = source.identity and source.files.identify(source.identity, self.subject.identity(), data)
        rules = [[rule.method, rule.options, str(rule.targets), str(rule.excludes)] for rule in request.rules]
        self.settings = [self.budget, rules, [[r.method, r.options] for r in offered.formats], only_stock]
        self.warnings: list[str] = []
        self._stand_in: tuple[Any, Path | None] | None = None
        self._calibration_path: Path | None = None

    def _way_down(self) -> str:
        if self.source.coarse:
            return "Layers of fewer than 8 bits are not rounded again, so load the float model or one of 8 bits."
        if self.request.stock_formats_only:
            return "With stock_formats_only off it may go lower."
        return "" if self.planner.calibrated else "With clip connected it calibrates, and goes down to 3.5 bits."

    def _identity(self, *stage: Any) -> Any:
        return self.data and [self.data, *stage]

    def _noted(self, stage: str, work: Callable[[], Any]) -> Any:
        """What an earlier run noted for this stage, or else the result of the work."""
        identity = self._identity(stage, self.settings)
        if found := note_job(identity, work).find(self.cache, temp_store()):
            return found.value
        value = work()
        return note_job(identity, lambda: value).run(self.cache).value

    @functools.cached_property
    def _found_calibration(self) -> Any:
        """One with the layers' effects serves every size."""
        jobs = (
            calibration_job(self._identity("calibration", measures), int, self._record)
            for measures in {True, self.measures}
        )
        return next(filter(None, (job.find(self.cache, temp_store()) for job in jobs)), None)

    @functools.cached_property
    def estimate(self) -> Estimate:
        calibrates = self.runs and self.given is None and self._found_calibration is None
        made = estimate(self.source, self.subject, self.room, self.size, self.cache, calibrates, self.measures)
        announce(f"Estimate: {made.text}")
        return made

    def _say(self, stage: str, detail: str = "") -> None:
        expected = f" (in all: {self.estimate.text})" if "estimate" in vars(self) else ""
        announce(f"{stage}{detail and ': '}{detail}{expected}")

    def _runnable(self) -> Any:
        """The source or, if that would be read from the disk at every step, a smaller copy of it."""
        if self._stand_in is None:
            self._stand_in = (self.patcher, None)
            chosen, size = replace(self.planner, rules=(), calibrated=False).choose(self.estimate.stand_in)
            if self.estimate.stand_in and size < 0.8 * self.source.model.size and temp_store().has_room_for(size):
                self._say("Making a smaller stand-in", format_size(size))
                plan_of = functools.partial(self.source.plan, {name: c.rule for name, c in chosen.items()}, ())
                self._stand_in = quantize_by(self.patcher, plan_of, False, None, None)[::2]
        return self._stand_in[0]

    def _drop_stand_in(self) -> None:
        if self._stand_in and (path := self._stand_in[1]):
            comfy.model_management.unload_model_and_clones(self._stand_in[0], all_devices=True)
            self._stand_in = None
            gc.collect()  # Windows deletes no file that is still mapped.
            Cache.drop(path)

    @property
    def _source_is_too_large(self) -> bool:
        """To be sampled from its file. ComfyUI copies all weights to Apple's GPU, and on a CPU those with a LoRA."""
        return not self.room.is_card and (bool(self.patcher.patches) or self.patcher.load_device.type != "cpu")

    def _record(self) -> Calibration:
        made, model = self.estimate, self._runnable()
        steps = 0 if self.patcher.is_clip else made.runs * made.subject.workload().calls
        recorder = Recorder(self.source.model, None, made.statistics, steps)
        say = functools.partial(self._say, "Calibrating")
        calibration, origin = made.subject.record(model, recorder, self.measures, made.runs, say)
        self.source.files.check()
        origin += f", with a stand-in of {format_size(model.model_size())}" * (model is not self.patcher)
        return replace(calibration, origin=origin, warnings=(*made.warnings, *calibration.warnings))

    @functools.cached_property
    def calibration(self) -> Calibration | None:
        made = self.estimate
        if self.given or not self.runs:
            return self.given
        if (kept := self._found_calibration) is None:
            self._runnable()  # Not inside the job, which holds a lock.
            job = calibration_job(self._identity("calibration", self.measures), lambda: made.statistics, self._record)
            kept = job.run(self.cache)
            if not self._source_is_too_large:
                self._drop_stand_in()
        self.warnings += kept.warnings
        self._calibration_path = kept.path
        return kept.value

    def _plan(self) -> dict[str, Any]:
        calibration = self.calibration
        self._say("Choosing each layer's format")
        with progress(len(self.source.model.layers)) as advance:
            device = self.patcher.load_device if self.measures else None
            chosen = self.planner.choose(self.budget, calibration, device, advance)[0]
        warnings = list(calibration.warnings) if calibration else []
        if calibration and self.measures and not any(record.probes for record in calibration.layers.values()):
            warnings.append("the calibration holds no measure of the layers' effect, so they all count alike.")
        elif calibration and self.measures and not self.patcher.is_clip:
            seen = self.planner.with_statistics(calibration).layers
            if missed := [name for name in chosen if seen[name].inputs and not seen[name].probes]:
                warnings.append(f"the effect of {some(missed)} was not measured, and is taken to be the median.")
        return {
            "rules": {name: [choice.rule.method, choice.rule.options] for name, choice in chosen.items()},
            "digest": calibration and calibration.digest(),
            "origin": "the calibration that is connected" if self.given else calibration and calibration.origin,
            "warnings": warnings,
        }

    def _pack(self, plan: dict[str, Any]) -> tuple[Any, Report, Path | None]:
        chosen = {name: Rule(*rule) for name, rule in plan["rules"].items()}

        def pack(calibration: Statistics | None) -> tuple[Any, Report, Path | None]:
            self._say("Quantizing the layers")
            plan_of = functools.partial(self.source.plan, chosen, self.request.rules)
            return quantize_by(self.patcher, plan_of, False, calibration, self.cache)

        if plan["digest"] and "calibration" not in vars(self):
            with contextlib.suppress(_NotPacked):
                return pack(_OnlyDigest(plan["digest"]))
        calibration = self.calibration if plan["digest"] else None
        if calibration:  # One that was made again may differ in its last bits, and is to find the same result.
            calibration = replace(calibration)
            calibration.known["digest"] = plan["digest"]
        return pack(calibration)

    def _error(self, result: Any) -> list[Any]:
        self._say("Measuring the output's error")
        reference = self._runnable() if self._source_is_too_large else self.patcher
        subject = self.estimate.subject if "estimate" in vars(self) else self.subject
        with progress(0):
            error, data = subject.error(reference, result)
        if not math.isfinite(error):
            raise QuantError(
                "The model gives NaN or infinite values on a further prompt. Check that it works in a sampler before "
                "this node; if it does, give a larger size_gb."
            )
        return [error, data, "the input" if reference is self.patcher else "the stand-in"]

    def _error_line(self, result: Any) -> tuple[str, float | None]:
        try:
            error, data, reference = self._noted("error", functools.partial(self._error, result))
        except (RuntimeError, MemoryError) as failure:
            if not isinstance(failure, OutOfRam) and not is_out_of_memory(failure):
                raise
            return "The output's error was not measured, for lack of memory.", None
        unseen = "of the pack's choice" if self.given else "that the calibration did not see"
        return f"Output error: {error:.1%} against {reference}, measured on {data} {unseen}.", error

    def _surprise(self, report: Report) -> str:
        """What to say first if little or nothing was done."""
        done, coarse = sum(row.error is not None for row in report.rows), len(self.source.coarse)
        if coarse > done:
            what = f"{coarse} layers were left alone" if done else "Nothing was changed"
            return f"{what}, as the model has fewer than 8 bits already. Load the float model or one of 8 bits."
        if done:
            return ""
        if self.source.settled:
            return "Nothing was changed, as the model is int8 already and fits. Give a smaller size_gb."
        return "Nothing was changed, as the rules or the preset keep every layer. Give rules that keep fewer."

    def run(self) -> tuple[Any, Summary]:
        try:
            made = self._run()
        except Exception:  # After Cancel, which is none, the stand-in is a finished stage.
            self._drop_stand_in()
            raise
        self._drop_stand_in()
        return made

    def _run(self) -> tuple[Any, Summary]:
        plan = self._noted("plan", self._plan)
        result, report, path = self._pack(plan)
        if self._calibration_path:
            Cache.demote(self._calibration_path)
        if 0 < self.request.size < report.size:
            raise QuantError(too_small(self.request.size, report.size))
        report.surprises.clear()  # The first line says it, and they advise this very node.
        settled = frozenset(name for name in self.source.settled if plan["rules"].get(name, [KEEP])[0] == KEEP)
        lines, error = [headline(result, report, self.room, settled)], None
        if surprise := self._surprise(report):
            lines[0] = f"{surprise} {lines[0]}"
        if report.errors() and self.runs:
            line, error = self._error_line(result)
            lines.append(line)
        elif report.errors():
            lines.append("The output's error was not measured. Connect clip for that." if self.given else _WITHOUT_DATA)
        if not self.request.size and self.floor > self.room.weights:
            lines.append(f"It stopped at its floor, as a smaller model would lose too much. {self._way_down()}".strip())
        if coarse := self.source.coarse:
            self.warnings.append(f"{some(coarse, 2)} have fewer than 8 bits already, and were not rounded again.")
        report.facts[:0] = [f"Calibrated on {plan['origin']}."] * bool(plan["digest"])
        if "estimate" in vars(self):
            report.facts.append(f"Estimate before the work: {self.estimate.text}.")
        if path:
            report.facts.append(f"File: {format_size(path.stat().st_size)} in {path.parent}, as {path.name}.")
        report.warnings[:0] = [*self.subject.warnings(), *plan["warnings"], *self.warnings]
        return result, Summary(lines, report, error)


def auto_quantize(request: Request) -> tuple[Any, Summary]:
    with progress(0):
        announce("Reading the model")
        result = _Stages(request).run()
    announce("Done")
    return result
