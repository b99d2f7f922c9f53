"""The configs that quantize any `nn.Module` in place. Their methods follow DiffSynth-Studio's quantization API."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard, TypeVar

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from .backends import PackedBackend, QuantBackend
from .calibration import Calibration
from .calibration.record import sample_rows
from .checkpoints.loading import align_mapped
from .errors import QuantError
from .families import Family
from .layers import ModuleSlots, QuantLinear
from .pipeline.imbalance import protect_unbalanced
from .pipeline.loop import Outcome, run
from .pipeline.measure import check_finite, damage_warnings, is_damaged
from .pipeline.report import Report
from .pipeline.survey import saved_tensors, survey_linears, weight_in
from .planning import Layer, Names, Plan, Reason, Rule, make_plan
from .planning.plan import KEEP
from .registry import build_backend, full_name
from .solvers.hessians import Rounding
from .support.devices import Device, usable
from .tensor import true_bytes

M = TypeVar("M", bound=nn.Module)
MODES = ("dynamic", "dequant_once")
_LEFT_AS_EXPECTED = (Reason.ADAPTER, Reason.KEPT)
logger = logging.getLogger("quant_core")


def _assigned(model: nn.Module, plan: Plan) -> Iterator[tuple[Any, QuantBackend]]:
    """Yield each layer that will be replaced, with its backend. This is lazy, so that each can be freed in turn."""
    return ((model.get_submodule(d.layer.name), d.backend) for d in plan.decisions if d.backend)


def _with_unbalanced_in_float(model: nn.Module, plan: Plan) -> Plan:
    def rows_of(layer: Layer) -> Tensor | None:
        weight = weight_in(model.get_submodule(layer.name))
        return None if weight is None or nn.parameter.is_lazy(weight) or weight.is_meta else sample_rows(weight)

    protected = protect_unbalanced(plan, rows_of)
    left = [f"{d.layer.name} is left as it is: {d.note}." for d in protected.decisions if d.reason is Reason.UNBALANCED]
    for warning in (*left, *protected.warnings[len(plan.warnings) :]):
        logger.warning("Quant Core: %s", warning)
    return protected


def _uses_loop(backend: QuantBackend | None, is_calibrated: bool) -> TypeGuard[PackedBackend]:
    """Return whether the shared loop quantizes for this backend, rather than the backend making its own layers."""
    if not isinstance(backend, PackedBackend):
        return False
    return is_calibrated or type(backend).create_quantized_linear is PackedBackend.create_quantized_linear


class _Config:
    """The methods that QuantizeConfig and MixedQuantizeConfig share."""

    mode: str
    load_prequantized: bool

    def _children(self) -> "Sequence[QuantizeConfig]":
        raise NotImplementedError

    def plan(
        self, model: nn.Module, family: Family | None = None, kept: Collection[str] = (), tied: Collection[str] = ()
    ) -> Plan:
        """Decide on each layer, and raise before anything has changed. Quantized layers are never quantized again.

        The layers `kept`, and those whose weight is tied already, stay in float unless `target_modules` names them. The
        layers `tied` will get another layer's weight when the model is loaded, and always stay in float.
        """
        layers, rules = [], [config._rule() for config in self._children()]
        for layer in survey_linears(model):
            module: Any = model.get_submodule(layer.name)
            reason = Reason.KEPT if layer.name in kept and not layer.skip_reason else layer.skip_reason
            if self._is_quantized(module):
                reason = Reason.QUANTIZED
            elif layer.name in tied:
                reason = Reason.TIED
            elif reason in (Reason.KEPT, Reason.TIED) and any(rule.targets.matches(layer.name) for rule in rules):
                reason = None
            layers.append(replace(layer, skip_reason=reason))
        plan = make_plan(layers, Rule(KEEP), rules, family, None)
        left = [d for d in plan.decisions if d.claimed and not d.backend and d.reason not in _LEFT_AS_EXPECTED]
        for warning in (*plan.all_warnings, *(f"{d.layer.name} is left as it is: {d.note}." for d in left)):
            logger.warning("Quant Core: %s", warning)
        return plan

    def _is_quantized(self, module: nn.Module) -> bool:
        """Return whether any backend has quantized the module, not only this config's."""
        is_packed = isinstance(module, QuantLinear) or isinstance(weight_in(module), QuantizedTensor)
        return is_packed or self.is_quantized_linear(module)

    def quantize_model(
        self,
        model: M,
        compute_device: Device = None,
        model_device: Device = None,
        calibration: Calibration | None = None,
    ) -> M:
        """Quantize the selected layers in place, one at a time. A device of None means where the layer is.

        With a calibration, int8 and the methods of 3 to 6 bits use GPTQ, which minimises the error of each layer's
        output.
        """
        if self.load_prequantized:
            return model
        compute_device, model_device = usable(compute_device), usable(model_device)
        for config in self._children():
            config.backend.validate_environment()
        plan = _with_unbalanced_in_float(model, self.plan(model))

        def weight_of(layer: Layer, device: Device = None) -> Any:
            return model.get_submodule(layer.name).weight

        for decision in plan.work:
            check_finite(decision.layer.name, weight_of(decision.layer))
        for warning in damage_warnings([key for key, value in model.named_parameters() if is_damaged(key, value)]):
            logger.warning("Quant Core: %s", warning)
        inputs_of = None if calibration is None else calibration.inputs_for(plan, weight_of)
        reports, slots, outcomes = logger.isEnabledFor(logging.DEBUG), ModuleSlots(model), {}
        size_before = sum(map(true_bytes, saved_tensors(model))) if reports else 0
        built_in = replace(plan, decisions=[d for d in plan.work if _uses_loop(d.backend, inputs_of is not None)])
        results = run(built_in, weight_of, inputs_of, compute_device, measure=reports)
        for decision, (old, backend) in zip(plan.work, _assigned(model, plan), strict=True):
            new: nn.Linear
            if _uses_loop(backend, inputs_of is not None):
                result = next(results)
                new, outcome = backend.around(result.weight, old, model_device or old.weight.device), result.outcome
            else:  # Such a backend may make any kind of layer.
                new = backend.create_quantized_linear(old, compute_device, model_device)
                outcome = Outcome(rounding=Rounding.NOT_CALIBRATED if inputs_of else None)
            if outcome.fallback or outcome.rounding not in (None, Rounding.CALIBRATED):
                logger.warning("Quant Core: %s: %s.", decision.layer.name, outcome.note)
            slots.replace(old, new)
            outcomes[decision.layer.name] = outcome
        align_mapped(model)
        if reports:
            report = Report.of(
                {d.layer.name: weight_in(model.get_submodule(d.layer.name)) for d in plan.decisions if d.claimed},
                saved_tensors(model),
            )
            report.add_work(plan, outcomes, size_before)
            logger.debug("%s", report)
        return model

    def dequantize_model(
        self,
        model: M,
        compute_dtype: torch.dtype = torch.bfloat16,
        compute_device: Device = None,
        model_device: Device = None,
    ) -> M:
        """In the mode `dequant_once`, turn packed layers back into plain Linears that carry the rounding error."""
        if self.mode != "dequant_once":
            return model
        compute_device, model_device = usable(compute_device), usable(model_device)
        slots = ModuleSlots(model)
        for backend in self._backends():
            for name in [name for name, module in model.named_modules() if backend.is_quantized_linear(module)]:
                layer: Any = model.get_submodule(name)
                plain = backend.dequantize_to_linear(layer, compute_dtype, compute_device, model_device)
                slots.replace(layer, plain)
        return model

    def prepare_for_prequantized_load(self, model: M, compute_dtype: torch.dtype = torch.bfloat16) -> M:
        """Swap in empty shells for `load_state_dict(assign=True)` to fill. No float weight is allocated."""
        slots = ModuleSlots(model)
        for layer, backend in _assigned(model, self.plan(model)):
            slots.replace(layer, backend.create_quantized_linear_shell(layer, compute_dtype))
        return model

    def is_quantized_linear(self, module: nn.Module) -> bool:
        return any(backend.is_quantized_linear(module) for backend in self._backends())

    def _backends(self) -> list[QuantBackend]:
        return [config.backend for config in self._children()]

    def _serializers(self) -> Iterator[QuantBackend]:
        """Yield one backend of each kind. Any built-in backend can serialize the layers of all built-in ones."""
        kinds = {PackedBackend if isinstance(b, PackedBackend) else type(b): b for b in self._backends()}
        yield from sorted(kinds.values(), key=lambda backend: not isinstance(backend, PackedBackend))

    def flatten_state_dict(self, state_dict: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Contiguous tensors and text metadata, ready for safetensors."""
        tensors, metadata = dict(state_dict), {"format": "pt"}
        for backend in self._serializers():
            tensors, entries = backend.flatten_state_dict(tensors)
            metadata |= {str(key): str(value) for key, value in entries.items()}
        return {key: tensor.contiguous() for key, tensor in tensors.items()}, metadata

    def unflatten_state_dict(
        self, state_dict: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
    ) -> dict[str, Tensor]:
        """Undo `flatten_state_dict`, giving a state dict for `load_state_dict(assign=True)`."""
        tensors = dict(state_dict)
        for backend in reversed(list(self._serializers())):
            tensors = backend.unflatten_state_dict(tensors, metadata or {})
        return tensors


@dataclass
class QuantizeConfig(_Config):
    """One method for the selected Linear layers. A name matches a layer's dotted name or a dotted tail of it."""

    method: str
    mode: str = "dynamic"
    target_modules: list[str] | None = None
    exclude_modules: list[str] | None = None
    backend_config_kwargs: dict[str, Any] = field(default_factory=dict)
    load_prequantized: bool = False

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise QuantError(f"Unknown mode {self.mode!r}. The modes are: {', '.join(MODES)}.")
        for argument in ("target_modules", "exclude_modules"):
            names = getattr(self, argument)
            if names is not None and not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
                raise QuantError(f"{argument} must be a list of names, such as ['to_q', 'to_k'], not {names!r}.")
        if not isinstance(self.backend_config_kwargs or {}, Mapping):
            raise QuantError(f"backend_config_kwargs must be a dict of options, not {self.backend_config_kwargs!r}.")
        self.method = full_name(self.method)
        self.backend = build_backend(self.method, self.backend_config_kwargs or {})

    def _children(self) -> "Sequence[QuantizeConfig]":
        return [self]

    def _rule(self) -> Rule:
        # A rule without targets selects all layers, so an empty list has to become an exclusion of all.
        excludes = ["*"] if self.target_modules == [] else self.exclude_modules or ()
        return Rule(self.method, {}, Names.exact(self.target_modules or ()), Names.exact(excludes), built=self.backend)


@dataclass
class MixedQuantizeConfig(_Config):
    """Several configs, each for its own layers."""

    configs: list[QuantizeConfig]
    load_prequantized: bool = False

    def __post_init__(self) -> None:
        configs = self.configs
        if not (isinstance(configs, list) and configs and all(isinstance(c, QuantizeConfig) for c in configs)):
            raise QuantError("configs must be a list of at least one QuantizeConfig.")
        if len({config.mode for config in configs}) > 1:
            raise QuantError(f"The configs differ in mode: {[config.mode for config in configs]}. Give them one mode.")
        if any(config.load_prequantized for config in configs):
            raise QuantError("Set load_prequantized on the MixedQuantizeConfig, not on the configs inside it.")
        self.mode = configs[0].mode

    def _children(self) -> Sequence[QuantizeConfig]:
        return self.configs


def estimate_size(model: nn.Module, config: QuantizeConfig | MixedQuantizeConfig) -> int:
    """The bytes of the model's parameters and saved buffers once it is quantized. Works on the meta device."""
    size, replaced = 0, set()
    for layer, backend in _assigned(model, _with_unbalanced_in_float(model, config.plan(model))):
        dtype = torch.bfloat16 if layer.weight is None else layer.weight.dtype
        size += backend.weight_bytes((layer.out_features, layer.in_features), dtype)
        replaced.add(id(layer))
    kept = {
        id(tensor): tensor
        for key, tensor in model.state_dict(keep_vars=True).items()
        if not (key.endswith(".weight") and id(model.get_submodule(key.removesuffix(".weight"))) in replaced)
    }
    return size + sum(map(true_bytes, kept.values()))
