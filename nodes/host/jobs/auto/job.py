"""One run of Auto Quantize, described before any work: its choices, its size, and which stored results can serve it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quant_core.calibration import Calibration
from quant_core.pipeline.history import Redo, Scope
from quant_core.pipeline.wording import way_to_go_lower
from quant_core.planning import Rule
from quant_core.planning.allocation import Menu
from quant_core.planning.automatic import all_int8, auto_menu, lowest_rung_size
from quant_core.planning.formats import Offer, offer
from quant_core.planning.plan import KEEP
from quant_core.store.folder import Store

from ...detection import has_format_of
from ...files.store import Results, cache_store
from ..calibrate import calibration_key
from ..keys import joined, key_of
from .estimate import Room, Work, work_for
from .signature import Signature, difference
from .source import Source
from .subjects import Subject

_SAME_SIZE = 0.1
"""A stored result serves if it was planned for a size within this share of the one that is wanted now."""


@dataclass(frozen=True)
class Request:
    subject: Subject
    size: int
    """0 for what suits the device."""
    rules: Sequence[Rule] = ()
    calibration: Calibration | None = None
    cache: Store | None = None
    stock_formats_only: bool = False
    recalibrate: bool = False


@dataclass(frozen=True)
class Job:
    request: Request
    source: Source
    offer: Offer
    menu: Menu
    budget: int
    """The bytes for the weights, without the LoRAs beside them."""
    work: Work
    signature: Signature
    """Empty if the model is not to be run."""
    results: Results

    @property
    def calibrates(self) -> bool:
        return bool(self.signature) and self.request.calibration is None

    @property
    def calibration_key(self) -> str | None:
        return joined(self.source.key, self.request.subject.key())

    @property
    def result_key(self) -> str | None:
        """It holds what the user asked for, and nothing that an update of ComfyUI or of a library could change."""
        request, taken = self.request, {*self.menu.choices, *(d.layer.name for d in self.menu.base.work)}
        rules = [[rule.method, rule.options, str(rule.targets), str(rule.excludes)] for rule in request.rules]
        rounded_in = {name: patches for name, patches in self.source.rounded_in.items() if name in taken}
        size = request.size if request.size - self.source.adapter_bytes <= self.budget else 0
        data = self.calibration_key if self.calibrates else key_of(calibration_key(request.calibration))
        return joined(self.source.key, data, key_of(size, rules, request.stock_formats_only, rounded_in))

    def objection(self, notes: Mapping[str, Any]) -> Redo | None:
        """Why the calibration that an entry holds, or was made with, does not serve this run."""
        if not self.calibrates:
            return None
        made = notes["calibration"]
        if cause := difference(made["signature"], self.signature):
            return cause
        return Redo.ASKED if self.request.recalibrate else Scope(**made["scope"]).falls_short_of(self.work.scope)

    def takes_result(self, notes: Mapping[str, Any]) -> bool:
        methods = {name: {choice.rule.method for choice in choices} for name, choices in self.menu.choices.items()}
        if notes["plan"].keys() != methods.keys() or self.objection(notes):
            return False
        if any(method not in methods[name] for name, (method, _) in notes["plan"].items()):
            return False
        size = self.source.model.size_under(self.menu.plan(rules_in(notes))) + self.source.adapter_bytes
        return abs(notes["budget"] - self.budget) <= _SAME_SIZE * self.budget and not 0 < self.request.size < size


def rules_in(notes: Mapping[str, Any]) -> dict[str, Rule]:
    return {name: Rule(*rule) for name, rule in notes["plan"].items()}


def describe_job(request: Request, keep_adapters: bool = True) -> Job:
    subject, stock_only = request.subject, request.stock_formats_only
    source = Source.of(subject.patcher, keep_adapters)
    room, offered = Room.of(source, subject), offer(subject.patcher.load_device, has_format_of if stock_only else None)
    has_data = subject.can_run or request.calibration is not None
    menu = auto_menu(source.model, request.rules, offered, source.in_int8, has_data, stock_only)
    if request.size:
        advice = way_to_go_lower(bool(source.coarse), stock_only, has_data)
        menu.require_fit(request.size, advice)
        if menu.smallest + source.adapter_bytes > request.size:  # The LoRAs fit only if they are rounded in.
            return describe_job(request, keep_adapters=False)
    int8 = all_int8(menu)
    budget = (request.size or room.weights) - source.adapter_bytes
    budget = min(menu.size_of(int8), budget if request.size else max(budget, lowest_rung_size(menu)))
    has_work = budget < menu.size_of(int8) or menu.base.work or any(c.rule.method != KEEP for c in int8.values())
    signature = (
        subject.signature() | {Redo.LORAS.name: [[source.lora_strength]]} if subject.can_run and has_work else {}
    )
    work = work_for(source, subject, room, budget)
    return Job(request, source, offered, menu, budget, work, signature, Results(request.cache or cache_store()))
