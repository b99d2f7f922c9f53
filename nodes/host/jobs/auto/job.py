"""Describes a run of Auto Quantize before any work: its choices, its size, and which cached results it can use."""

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
"""A cached result is reused if it was planned for a size within this share of the one that is wanted now."""


@dataclass(frozen=True)
class AutoRequest:
    """The inputs of an Auto Quantize node."""

    runner: ModelRunner
    size: int
    """The most bytes that the result may take, or 0 to choose a size that suits the device."""
    rules: Sequence[Rule] = ()
    calibration: Calibration | None = None
    cache: Store | None = None
    stock_formats_only: bool = False
    recalibrate: bool = False
    compare_with: Any = None
    """Another patcher of the same model, to be measured on the same prompts."""
    bits_to_publish: float = 0.0
    """If not 0, the bits per weight of a file for other people, in place of `size`.

    The plan then ignores this machine's device, and LoRAs are merged before quantizing.
    """

    def __post_init__(self) -> None:
        if self.compare_with is not None and type(self.compare_with.model) is not type(self.runner.patcher.model):
            raise QuantError("compare_with is another kind of model. Connect another version of the same model.")


@dataclass(frozen=True)
class Job:
    """A request, with everything that can be worked out for it before calibrating or quantizing."""

    request: AutoRequest
    source: SourceModel
    offered_formats: OfferedFormats
    layer_choices: LayerChoices
    timing: StepTimeModel
    default: DefaultSize | None
    """None if the user gave a size."""
    budget: int
    """The bytes allowed for the weights, not counting the LoRAs that stay separate."""
    work_estimate: WorkEstimate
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
        """The undecided layers that see only the timestep, so that a sweep covers every input that they can get."""
        embedder = self.source.embedder
        if embedder is None or not embedder.sees_only_time:
            return []
        return [name for name in self.layer_choices.choices if embedder.modulation.includes(name)]

    def swept(self, calibration: Calibration | None) -> Calibration | None:
        """Return the statistics to quantize with: the calibration, if any, and a sweep of the modulation layers."""
        # A job that calibrates has no calibration here only if that was evicted from the cache.
        if self.source.embedder is None or (self.calibrates and calibration is None):
            return calibration
        return with_sweep(calibration or replace(self.source.blank, is_partial=True), self.source.embedder)

    @property
    def result_key(self) -> str | None:
        """The result's cache key. It covers what the user asked for, and nothing that a software update changes."""
        request, taken = (
            self.request,
            {*self.layer_choices.choices, *(d.layer.name for d in self.layer_choices.base.work)},
        )
        rules = [[rule.method, rule.options, str(rule.targets), str(rule.excludes)] for rule in request.rules]
        rounded_in: dict[str, Any] = {
            name: patches for name, patches in self.source.rounded_in.items() if name in taken
        }
        # The modulation layers are fitted to the embedder's output.
        if self.source.embedder and self.source.embedder.sees_only_time:
            rounded_in["embedder"] = list(embedder_patches(self.source.patcher, self.source.patcher.patches).items())
        size = "int8" if self.budget >= self.layer_choices.size_of(all_int8(self.layer_choices)) else request.size
        size = f"{request.bits_to_publish} bits" if request.bits_to_publish else size
        data = self.calibration_key if self.calibrates else key_of(calibration_key(request.calibration))
        return joined(self.source.key, data, key_of(size, rules, request.stock_formats_only, rounded_in))

    def reason_to_recalibrate(self, notes: Mapping[str, Any]) -> RecalibrationReason | None:
        """Return why the calibration in a cache entry, or behind it, does not suit this run. None if it does."""
        if not self.calibrates:
            return None
        calibration_notes = notes["calibration"]
        if cause := difference(calibration_notes["signature"], self.signature):
            return cause
        return (
            RecalibrationReason.ASKED
            if self.request.recalibrate
            else CalibrationScope(**calibration_notes["scope"]).falls_short_of(self.work_estimate.scope)
        )

    def can_reuse_result(self, notes: Mapping[str, Any]) -> bool:
        """Return whether a cached result has the same layers, allowed methods, and about the same size."""
        methods = {
            name: {choice.rule.method for choice in choices} for name, choices in self.layer_choices.choices.items()
        }
        for name in self.timestep_layers:
            methods[name].update(rule.method for rule in self.offered_formats.for_timestep_layers)
        if notes["plan"].keys() != methods.keys() or self.reason_to_recalibrate(notes):
            return False
        if any(method not in methods[name] for name, (method, _) in notes["plan"].items()):
            return False
        size = self.source.model.size_under(self.layer_choices.plan(rules_in(notes))) + self.source.adapter_bytes
        return abs(notes["budget"] - self.budget) <= _SAME_SIZE * self.budget and not 0 < self.request.size < size


def rules_in(notes: Mapping[str, Any]) -> dict[str, Rule]:
    return {name: Rule(*rule) for name, rule in notes["plan"].items()}


def _with_unbalanced_in_float(source: SourceModel, rules: Sequence[Rule]) -> tuple[Model, list[str]]:
    """Return the model with its unbalanced layers left in float, and warnings. This serves without sensitivities."""
    plan = source.model.plan(Recipe(INT8, rules))
    protected = protect_unbalanced(plan, lambda layer: source.blank.layers[layer.name].rows)
    layers = [
        replace(d.layer, skip_reason=d.reason) if d.reason is Reason.UNBALANCED else d.layer
        for d in protected.decisions
    ]
    return replace(source.model, layers=layers), protected.warnings[len(plan.warnings) :]


def _for_stock_loader(model: Model, blank: Calibration) -> Model:
    """Return the model with the layers left in float that ComfyUI's built-in loader would misread."""
    misread = {name for name, record in blank.layers.items() if record.needs_own_loader}
    layers = [
        replace(layer, skip_reason=Reason.STOCK_LOADER) if layer.name in misread and not layer.skip_reason else layer
        for layer in model.layers
    ]
    if misread and all(layer.skip_reason for layer in layers):
        raise QuantError(
            "Load CLIP cannot read any quantized layer of this text encoder. Turn stock_formats_only off, and open "
            "the saved file with Load Prequantized Text Encoder."
        )
    return replace(model, layers=layers)


def describe_job(request: AutoRequest, keep_adapters: bool = True) -> Job:
    """Work out the formats, the size and the cost of a request. Raise if the model cannot fit the size."""
    runner, stock_only, calibration = request.runner, request.stock_formats_only, request.calibration
    bits, device = request.bits_to_publish, runner.patcher.load_device
    source = SourceModel.of(runner.patcher, keep_adapters and not bits)
    if bits:  # fp8 may be as fast as int8 on this GPU, but need not be on other people's.
        source = replace(source, may_stay=source.may_stay - {x.name for x in source.model.layers if x.is_fp8})
    has_data = runner.can_run or calibration is not None
    has_effects = any(record.probes for record in calibration.layers.values()) if calibration else runner.can_run
    model, warnings = (source.model, []) if has_effects else _with_unbalanced_in_float(source, request.rules)
    if stock_only or bits:
        model = _for_stock_loader(model, source.blank)
    offered = offer_for_publishing(bits) if bits else offer(device, has_format_of if stock_only else None)
    layer_choices = auto_menu(model, request.rules, offered, source.may_stay, has_data, stock_only)
    base = layer_choices.base
    layer_choices = replace(layer_choices, base=replace(base, warnings=[*base.warnings, *warnings]))

    memory = room_for(model, runner)
    fast = [r.method for r in offered.formats if bits or (has_kernel(r, device) and not runner.patcher.is_clip)]
    timing, int8 = StepTimeModel(model, memory, runner.working()[1], fast, source.may_stay), all_int8(layer_choices)
    changes_layers = layer_choices.base.work or any(choice.rule.method != KEEP for choice in int8.values())
    largest = int(layer_choices.size_of(int8) * (ABOVE_INT8 if has_effects and changes_layers else 1))
    if bits:
        default, budget = None, largest if bits == 8 else size_for_bits(layer_choices, bits)
    elif request.size:
        layer_choices.require_fit(request.size, way_to_go_lower(bool(source.coarse), stock_only, has_data))
        # The LoRAs fit only if they are merged into the weights.
        if layer_choices.smallest + source.adapter_bytes > request.size:
            return describe_job(request, keep_adapters=False)
        default, budget = None, min(largest, request.size - source.adapter_bytes)
    else:
        default = default_size(layer_choices, timing)
        budget = largest if default.limit is SizeLimit.NOTHING else default.size

    is_run = runner.can_run and (changes_layers or budget < layer_choices.size_of(int8))
    signature = runner.signature() | {RecalibrationReason.LORAS.name: [[source.lora_strength]]} if is_run else {}
    speeds = measured_speeds(device, compute_dtype(runner.patcher))
    estimate = work_for(model, runner, memory, budget, free_ram(), speeds)
    results = ResultStores(request.cache or cache_store())
    return Job(request, source, offered, layer_choices, timing, default, budget, estimate, signature, results)
