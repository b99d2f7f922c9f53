"""Quantize any `nn.Module` in place. The calls follow DiffSynth-Studio's quantization API."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from .backends import PackedBackend, QuantBackend
from .backends.packed import CALIBRATED, NOT_CALIBRATED
from .calibration import Calibration
from .devices import Device, usable
from .errors import QuantError, some
from .layers import QuantLinear, has_stock_forward, replace_module
from .measure import check_finite
from .planning import Names
from .planning.plan import drawbacks
from .registry import build_backend
from .tensor import is_plain, true_bytes

M = TypeVar("M", bound=nn.Module)
MODES = ("dynamic", "dequant_once")
logger = logging.getLogger("quant_core")


class _Config:
    """The calls, over one config or several."""

    mode: str
    load_prequantized: bool

    def _children(self) -> "Sequence[QuantizeConfig]":
        raise NotImplementedError

    def _assign(self, model: nn.Module) -> dict[str, QuantBackend]:
        """The backend for each layer that will be replaced. Raises before anything has changed."""
        linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear) and name}
        if not linears:
            raise QuantError("The model holds no Linear layer. If it is one itself, wrap it in nn.Sequential.")
        owners: dict[str, QuantizeConfig] = {}
        for config in self._children():
            selected = config._select(list(linears))
            if shared := [name for name in selected if name in owners]:
                raise QuantError(
                    f"The configs for {owners[shared[0]].method} and {config.method} overlap: both select "
                    f"{some(shared)}. Narrow one's target_modules, or add those layers to its exclude_modules."
                )
            owners.update(dict.fromkeys(selected, config))
        assigned = {}
        for name, config in owners.items():
            if reason := self._obstacle(linears[name], config.backend):
                logger.warning("Quant Core: %s is left as it is: %s.", name, reason)
            else:
                assigned[name] = config.backend
        return assigned

    def _obstacle(self, layer: nn.Linear, backend: QuantBackend) -> str | None:
        if (
            isinstance(layer, QuantLinear)
            or isinstance(layer.weight, QuantizedTensor)
            or self.is_quantized_linear(layer)
        ):
            return "it is already quantized"
        if layer.weight is not None and (not is_plain(layer.weight) or not layer.weight.is_floating_point()):
            return "another library has already quantized it"
        if layer.state_dict().keys() - {"weight", "bias"}:
            return "it holds more than a weight and a bias"
        if not has_stock_forward(layer):
            return "it has a forward of its own"
        return backend.unfit((layer.out_features, layer.in_features))

    def quantize_model(
        self,
        model: M,
        compute_device: Device = None,
        model_device: Device = None,
        calibration: Calibration | None = None,
    ) -> M:
        """Pack the selected layers in place, one at a time. A device of None means where the layer is.

        With a calibration, the methods of 3 to 6 bits and int8 round so as to keep each layer's output.
        """
        if self.load_prequantized:
            return model
        compute_device, model_device = usable(compute_device), usable(model_device)
        for config in self._children():
            config.backend.validate_environment()
        assigned = self._assign(model)
        layers: dict[str, Any] = {name: model.get_submodule(name) for name in assigned}
        for name in assigned:
            check_finite(name, layers[name].weight)
        for warning in drawbacks((name, layers[name].in_features, b) for name, b in assigned.items()):
            logger.warning("Quant Core: %s", warning)
        records = (
            {} if calibration is None else calibration.match({n: model.get_parameter(f"{n}.weight") for n in assigned})
        )
        for name, backend in assigned.items():
            layer = layers.pop(name)  # So that each float weight is freed in its turn.
            new: nn.Linear
            if name in records and isinstance(backend, PackedBackend):
                new, note = backend.create_calibrated_linear(layer, records[name].inputs, compute_device, model_device)
            else:
                new, note = backend.create_quantized_linear(layer, compute_device, model_device), NOT_CALIBRATED
            if name in records and note != CALIBRATED:
                logger.warning("Quant Core: %s: %s.", name, note)
            replace_module(model, layer, new)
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
        for backend in self._backends():
            for name in [name for name, module in model.named_modules() if backend.is_quantized_linear(module)]:
                layer: Any = model.get_submodule(name)
                plain = backend.dequantize_to_linear(layer, compute_dtype, compute_device, model_device)
                replace_module(model, layer, plain)
        return model

    def prepare_for_prequantized_load(self, model: M, compute_dtype: torch.dtype = torch.bfloat16) -> M:
        """Swap in empty shells for `load_state_dict(assign=True)` to fill. No float weight is allocated."""
        for name, backend in self._assign(model).items():
            layer: Any = model.get_submodule(name)
            replace_module(model, layer, backend.create_quantized_linear_shell(layer, compute_dtype))
        return model

    def is_quantized_linear(self, module: nn.Module) -> bool:
        return any(backend.is_quantized_linear(module) for backend in self._backends())

    def _backends(self) -> list[QuantBackend]:
        return [config.backend for config in self._children()]

    def _serializers(self) -> Iterator[QuantBackend]:
        """One backend of each kind. Any built-in one handles the layers of them all."""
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
        """What `load_state_dict(assign=True)` takes."""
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
        self.backend = build_backend(self.method, self.backend_config_kwargs or {})

    def _children(self) -> "Sequence[QuantizeConfig]":
        return [self]

    def _select(self, names: list[str]) -> list[str]:
        targets, excludes = Names.exact(self.target_modules or ()), Names.exact(self.exclude_modules or ())
        if unmatched := targets.unmatched(names):
            raise QuantError("In target_modules, " + " ".join(unmatched))
        for sentence in excludes.unmatched(names):
            logger.warning("Quant Core: in exclude_modules, %s", sentence)
        selected = [n for n in names if (self.target_modules is None or targets.matches(n)) and not excludes.matches(n)]
        if not selected:
            raise QuantError(
                f"The selection for {self.method} leaves no layer. Widen target_modules, or shorten exclude_modules."
            )
        return selected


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
    for name, backend in config._assign(model).items():
        layer: Any = model.get_submodule(name)
        dtype = torch.bfloat16 if layer.weight is None else layer.weight.dtype
        size += backend.weight_bytes((layer.out_features, layer.in_features), dtype)
        replaced.add(id(layer))
    kept = {
        id(tensor): tensor
        for key, tensor in model.state_dict(keep_vars=True).items()
        if not (key.endswith(".weight") and id(model.get_submodule(key.removesuffix(".weight"))) in replaced)
    }
    return size + sum(map(true_bytes, kept.values()))
