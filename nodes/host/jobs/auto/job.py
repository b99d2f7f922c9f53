"""One run of Auto Quantize, described before any work: its choices, its size, and which stored results can serve it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from quant_core.calibration import Calibration
from quant_core.calibration.sweep import with_sweep
from quant_core.errors import QuantError
from quant_core.pipeline.imbalance import protect_unbalanced
from quant_core.pipeline.run_details import CalibrationScope, RecalibrationReason
from quant_core.pipeline.wording import way_to_go_lower
from quant_core.planning import Reason, Recipe, Rule
from quant_core.planning.allocation import LayerChoices
from quant_core.planning.automatic import (
    ABOVE_INT8,
    DefaultSize,
    SizeLimit,
    all_int8,
    auto_menu,
    default_size,
    size_for_bits,
)
from quant_core.planning.formats import INT8, OfferedFormats, has_kernel, offer, offer_for_publishing
from quant_core.planning.model import Model
from quant_core.planning.plan import KEEP
from quant_core.planning.speed import StepTimeModel
from quant_core.store.folder import Store

from ...detection import has_format_of
from ...files.store import ResultStores, cache_store
from ...runtime.model_facts import compute_dtype
from ...runtime.timesteps import embedder_patches
from ..calibrate import calibration_key
from ..keys import joined, key_of
from .estimate import WorkEstimate, free_ram, measured_speeds, room_for, work_for
from .runners import ModelRunner
from .signature import Signature, difference
from .source import SourceModel

_SAME_SIZE = 0.1
"""A stored result serves if it was planned for a size within this share of the one that is wanted now."""


@dataclass(frozen=True)
class AutoRequest:
    runner: ModelRunner
    size: int
    """0 for what suits the device."""
    rules: Sequence[Rule] = ()
    calibration: Calibration | None = None
    cache: Store | None = None
    stock_formats_only: bool = False
    recalibrate: bool = False
    compare_with: Any = None
    """Another patcher of the same model, to be measured on the same prompts."""
    bits_to_publish: float = 0.0
    """In place of `size`, for a file that others will run. This device then has no say, and LoRAs are rounded in."""

    def __post_init__(self) -> None:
        if self.compare_with is not None and type(self.compare_with.model) is not type(self.runner.patcher.model):
            raise QuantError("compare_with is another kind of model. Connect another version of the same model.")


@dataclass(frozen=True)
class Job:
    request: AutoRequest
    source: SourceModel
    offer: OfferedFormats
    menu: LayerChoices
    timing: StepTimeModel
    default: DefaultSize | None
    """None if the user gave a size."""
    budget: int
    """The bytes for the weights, without the LoRAs beside them."""
    work: WorkEstimate
    signature: Signature
    """Empty if the model is not to be run."""
    results: ResultStores

    @property
    def calibrates(self) -> bool:
        return bool(self.signature) and self.request.calibration is None

    @property
    def calibration_key(self) -> str | None:
        return joined(self.source.key, self.request.runner.key())

    @property
    def timestep_layers(self) -> list[str]:
        """The free layers that see only the timestep, so that a sweep covers every input that they can get."""
        embedder = self.source.embedder
        if embedder is None or not embedder.sees_only_time:
            return []
        return [name for name in self.menu.choices if embedder.modulation.includes(name)]

    def swept(self, calibration: Calibration | None) -> Calibration | None:
        """The statistics to round with: the calibration's if there is one, and a sweep of the modulation layers."""
        if self.source.embedder is None or (self.calibrates and calibration is None):  # It has left the store.
            return calibration
        return with_sweep(calibration or replace(self.source.blank, is_partial=True), self.source.embedder)

    @property
    def result_key(self) -> str | None:
        """It holds what the user asked for, and nothing that an update of ComfyUI or of a library could change."""
        request, taken = self.request, {*self.menu.choices, *(d.layer.name for d in self.menu.base.work)}
        rules = [[rule.method, rule.options, str(rule.targets), str(rule.excludes)] for rule in request.rules]
        rounded_in: dict[str, Any] = {
            name: patches for name, patches in self.source.rounded_in.items() if name in taken
        }
        if self.source.embedder and self.source.embedder.sees_only_time:  # The codes are fitted to its output.
            rounded_in["embedder"] = list(embedder_patches(self.source.patcher, self.source.patcher.patches).items())
        size = "int8" if self.budget >= self.menu.size_of(all_int8(self.menu)) else request.size
        size = f"{request.bits_to_publish} bits" if request.bits_to_publish else size
        data = self.calibration_key if self.calibrates else key_of(calibration_key(request.calibration))
        return joined(self.source.key, data, key_of(size, rules, request.stock_formats_only, rounded_in))

    def objection(self, notes: Mapping[str, Any]) -> RecalibrationReason | None:
        """Why the calibration that an entry holds, or was made with, does not serve this run."""
        if not self.calibrates:
            return None
        made = notes["calibration"]
        if cause := difference(made["signature"], self.signature):
            return cause
        return (
            RecalibrationReason.ASKED
            if self.request.recalibrate
            else CalibrationScope(**made["scope"]).falls_short_of(self.work.scope)
        )

    def takes_result(self, notes: Mapping[str, Any]) -> bool:
        methods = {name: {choice.rule.method for choice in choices} for name, choices in self.menu.choices.items()}
        for name in self.timestep_layers:
            methods[name].update(rule.method for rule in self.offer.for_timestep_layers)
        if notes["plan"].keys() != methods.keys() or self.objection(notes):
            return False
        if any(method not in methods[name] for name, (method, _) in notes["plan"].items()):
            return False
        size = self.source.model.size_under(self.menu.plan(rules_in(notes))) + self.source.adapter_bytes
        return abs(notes["budget"] - self.budget) <= _SAME_SIZE * self.budget and not 0 < self.request.size < size


def rules_in(notes: Mapping[str, Any]) -> dict[str, Rule]:
    return {name: Rule(*rule) for name, rule in notes["plan"].items()}


def _with_unbalanced_in_float(source: SourceModel, rules: Sequence[Rule]) -> tuple[Model, list[str]]:
    """The model to plan for where no effects are measured, and warnings."""
    plan = source.model.plan(Recipe(INT8, rules))
    protected = protect_unbalanced(plan, lambda layer: source.blank.layers[layer.name].rows)
    layers = [
        replace(d.layer, skip_reason=d.reason) if d.reason is Reason.UNBALANCED else d.layer
        for d in protected.decisions
    ]
    return replace(source.model, layers=layers), protected.warnings[len(plan.warnings) :]


def _for_stock_loader(model: Model, blank: Calibration) -> Model:
    """The model without the layers that ComfyUI's own loader would misread."""
    misread = {name for name, record in blank.layers.items() if record.needs_own_loader}
    layers = [
        replace(layer, skip_reason=Reason.STOCK_LOADER) if layer.name in misread and not layer.skip_reason else layer
        for layer in model.layers
    ]
    if misread and all(layer.skip_reason for layer in layers):
        raise QuantError(
            "Load CLIP reads no quantized layer of this text encoder. Turn stock_formats_only off, and open the saved "
            "file with Load Prequantized Text Encoder."
        )
    return replace(model, layers=layers)


def describe_job(request: AutoRequest, keep_adapters: bool = True) -> Job:
    runner, stock_only, given = request.runner, request.stock_formats_only, request.calibration
    bits, device = request.bits_to_publish, runner.patcher.load_device
    source = SourceModel.of(runner.patcher, keep_adapters and not bits)
    if bits:  # Whether fp8 is as fast as int8 here says nothing of other people's cards.
        source = replace(source, may_stay=source.may_stay - {x.name for x in source.model.layers if x.is_fp8})
    has_data = runner.can_run or given is not None
    has_effects = any(record.probes for record in given.layers.values()) if given else runner.can_run
    model, warnings = (source.model, []) if has_effects else _with_unbalanced_in_float(source, request.rules)
    if stock_only or bits:
        model = _for_stock_loader(model, source.blank)
    offered = offer_for_publishing(bits) if bits else offer(device, has_format_of if stock_only else None)
    menu = auto_menu(model, request.rules, offered, source.may_stay, has_data, stock_only)
    menu = replace(menu, base=replace(menu.base, warnings=[*menu.base.warnings, *warnings]))

    room = room_for(model, runner)
    fast = [r.method for r in offered.formats if bits or (has_kernel(r, device) and not runner.patcher.is_clip)]
    timing, int8 = StepTimeModel(model, room, runner.working()[1], fast), all_int8(menu)
    changes_layers = menu.base.work or any(choice.rule.method != KEEP for choice in int8.values())
    largest = int(menu.size_of(int8) * (ABOVE_INT8 if has_effects and changes_layers else 1))
    if bits:
        default, budget = None, largest if bits == 8 else size_for_bits(menu, bits)
    elif request.size:
        menu.require_fit(request.size, way_to_go_lower(bool(source.coarse), stock_only, has_data))
        if menu.smallest + source.adapter_bytes > request.size:  # The LoRAs fit only if they are rounded in.
            return describe_job(request, keep_adapters=False)
        default, budget = None, min(largest, request.size - source.adapter_bytes)
    else:
        default = default_size(menu, timing)
        budget = largest if default.limit is SizeLimit.NOTHING else default.size

    runs = runner.can_run and (changes_layers or budget < menu.size_of(int8))
    signature = runner.signature() | {RecalibrationReason.LORAS.name: [[source.lora_strength]]} if runs else {}
    speeds = measured_speeds(device, compute_dtype(runner.patcher))
    work, results = (
        work_for(model, runner, room, budget, free_ram(), speeds),
        ResultStores(request.cache or cache_store()),
    )
    return Job(request, source, offered, menu, timing, default, budget, work, signature, results)
