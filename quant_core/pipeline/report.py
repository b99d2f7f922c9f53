"""What was done to a model and to each of its layers, as data. `wording.py` turns it into sentences."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ..layouts import label
from ..planning import Plan
from ..planning.formats import LOW_RANK
from ..solvers.hessians import Rounding
from ..tensor import is_packed, true_bytes, unwrap
from . import wording
from .floats import FloatReason, FloatTotal, beyond_linears, cause_of, explain_floats
from .loop import Outcome
from .run_details import AutoDetails, Storage


@dataclass(frozen=True)
class Row:
    """One layer of the model."""

    name: str
    shape: tuple[int, int]
    size: int
    """The bytes that the weight takes now."""
    method: str = ""
    """Empty for a layer in float."""
    error: float | None = None
    """The norm of the weight's error, relative to the weight's norm."""
    note: str = ""
    output_error: float | None = None
    """The relative error of the layer's output, on a calibration's inputs."""

    def outcome(self) -> str:
        if not self.method:
            return f"float: {self.note}" if self.note else "float"
        error = "" if self.error is None else f"weight error {self.error:.2%}"
        output_error = "" if self.output_error is None else f"output error {self.output_error:.2%}"
        return ", ".join(part for part in (self.method, output_error, error, self.note) if part)


@dataclass(frozen=True)
class OutputErrors:
    """The errors in the layers' outputs, on a calibration's inputs."""

    mean: float
    """The root mean square over all layers that the calibration saw."""
    worst: float
    worst_layer: str
    predicted: float | None
    """The error to expect in the model's output. None unless the calibration measured each layer's effect."""


def method_of(weight: Any) -> str:
    """The name of the method or format that a weight is quantized with. Empty for a float weight."""
    if is_packed(weight):
        return unwrap(weight).method or label(unwrap(weight))
    return weight._layout_cls if isinstance(weight, QuantizedTensor) else ""


@dataclass
class Report:
    """A model's size, its layers, and what the user should know about how it was made."""

    rows: list[Row]
    size: int
    """Bytes of the whole model."""
    parameters: int
    size_before: int | None = None
    facts: list[str] = field(default_factory=list)
    """Lines for the report's details."""
    warnings: list[str] = field(default_factory=list)
    stock: bool | None = None
    """Whether ComfyUI opens the saved file without this pack. None if that is not known."""
    causes: dict[FloatReason, FloatTotal] = field(default_factory=dict)
    """Why tensors are in float."""
    in_float: FloatTotal = field(default_factory=FloatTotal)
    surprises: list[str] = field(default_factory=list)
    """Explanations of a result that the settings would not lead the user to expect. They open the summary."""
    storage: Storage = field(default_factory=Storage)
    auto: AutoDetails | None = None
    output_errors: OutputErrors | None = None
    opens_with: list[str] = field(default_factory=list)
    """Sentences that name the loaders of the saved file."""
    fast_share: float | None = None
    """The share of the quantized weights that run on a fast kernel. None if the model is not on a device."""
    is_calibrated: bool = False

    @classmethod
    def of(cls, weights: Mapping[str, Tensor | None], tensors: Collection[Tensor]) -> "Report":
        """Describe a model as it is, from the weight of each layer to list and from all of its tensors."""
        rows = [
            Row(name, (0, 0), 0) if w is None else Row(name, (w.shape[0], w.shape[-1]), true_bytes(w), method_of(w))
            for name, w in weights.items()
        ]
        report = cls(rows, sum(map(true_bytes, tensors)), sum(tensor.numel() for tensor in tensors))
        report.causes = beyond_linears(tensors)
        for tensor in (tensor for tensor in tensors if not isinstance(tensor, QuantizedTensor)):
            report.in_float.add(tensor.numel(), true_bytes(tensor))
        return report

    def amend(self, fields: Mapping[str, Mapping[str, Any]]) -> None:
        """Set further fields of each named layer's row."""
        self.rows = [replace(row, **fields.get(row.name, {})) for row in self.rows]

    def add_work(self, plan: Plan, outcomes: Mapping[str, Outcome], size_before: int) -> None:
        """Add what the plan decided for each layer, and what came of quantizing it."""
        self.amend({decision.layer.name: {"note": decision.note} for decision in plan.decisions})
        self.amend({decision.layer.name: {"method": decision.method} for decision in plan.work})
        self.amend({name: {"error": outcome.error, "note": outcome.note} for name, outcome in outcomes.items()})
        roundings = [outcome.rounding for outcome in outcomes.values() if outcome.rounding]
        self.is_calibrated = Rounding.CALIBRATED in roundings
        self.facts[:0] = [wording.preset_line(plan), *([wording.summarize(roundings)] if roundings else [])]
        if any(decision.method == LOW_RANK for decision in plan.work):
            self.facts.append(f"For {LOW_RANK} layers, the error shown is the output error, not the weight error.")
        self.warnings += plan.all_warnings
        self.size_before = size_before
        self.surprises += wording.little_done(plan)
        left = {row.name: row for row in self.rows if not row.method}
        self.causes = {cause: amount for cause, amount in self.causes.items() if not cause.is_linear}
        for decision in plan.decisions:
            if row := left.get(decision.layer.name):
                self.causes.setdefault(cause_of(decision), FloatTotal()).add(math.prod(row.shape), row.size)

    def _float_lines(self) -> tuple[Sequence[str], Sequence[str]]:
        if not self.packed:
            return [], []
        return explain_floats(self.causes, FloatTotal(len(self.rows), self.parameters), self.in_float)

    def remarks(self) -> list[str]:
        """What follows the summary: the verdict on `compare_with`, and why much of the model is in float, if so."""
        comparison = [wording.comparison_line(*self.auto.comparison)] if self.auto and self.auto.comparison else []
        return [*comparison, *self._float_lines()[0]]

    def notes(self) -> list[str]:
        """The details, which most users need not read."""
        auto = wording.auto_facts(self, self.auto) if self.auto else []
        return [*auto, *self.facts, *wording.storage_facts(self.storage), *self._float_lines()[1]]

    def all_warnings(self) -> list[str]:
        auto = wording.auto_warnings(self.auto) if self.auto else []
        return [*auto, *self.warnings, *wording.storage_warnings(self.storage)]

    def data(self) -> dict[str, Any]:
        """The report for `json.dumps`. Sizes are in bytes, and errors are relative."""
        totals = {name: getattr(self, name) for name in ("size", "size_before", "parameters", "stock")}
        totals |= {"bits": self.bits(), "packed_bits": self.packed_bits()}
        totals |= zip(("mean_error", "worst_error"), self.errors() or (None, None), strict=False)
        totals["output_error"] = self.output_errors and asdict(self.output_errors)
        texts = {
            "summary": list(map(str, wording.summary_lines(self))),
            "headlines": [*self.surprises, *self.remarks()],
            "facts": self.notes(),
            "warnings": self.all_warnings(),
        }
        methods = Counter(row.method or "float" for row in self.rows)
        return {**totals, "methods": dict(methods), **texts, "layers": [asdict(row) for row in self.rows]}

    @property
    def packed(self) -> list[Row]:
        return [row for row in self.rows if row.method]

    def bits(self) -> float:
        """The bits per weight of the whole model."""
        return 8 * self.size / max(1, self.parameters)

    def packed_bits(self) -> float | None:
        """The bits per weight of the quantized layers, if there are any."""
        weights = sum(math.prod(row.shape) for row in self.packed)
        return 8 * sum(row.size for row in self.packed) / weights if weights else None

    def errors(self) -> tuple[float, float, str] | None:
        """The mean error, the worst, and the name of its layer, if any was measured."""
        errors = [(row.error, row.name) for row in self.packed if row.error is not None]
        return (sum(error for error, _ in errors) / len(errors), *max(errors)) if errors else None

    def __str__(self) -> str:
        return wording.report_text(self)
