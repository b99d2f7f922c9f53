"""Receivers fill the quantized layers of a model that `from_pretrained` builds, from float or saved weights.

Both kinds put empty quantized layers into the model first. transformers or diffusers then hands over each weight with
`take`, loads all other tensors itself, and calls `finish`.
"""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..calibration.record import sample_rows
from ..checkpoints.loading import packed_layer, takes_packed
from ..comfy_format.identity import identify
from ..errors import QuantError, some
from ..families import GENERIC, Family
from ..layers import ModuleSlots, fitted
from ..pipeline.imbalance import FloatAllowance, needs_protection, unprotected_warning
from ..pipeline.loop import run
from ..pipeline.measure import check_finite
from ..pipeline.survey import survey_linears
from ..solvers.hessians import Rounding
from ..support.columns import UNBALANCED, imbalance
from ..support.devices import CPU
from ..support.heap import trim_heap
from ..tensor import SizedTensor, as_parameter, is_packed, true_bytes
from . import offloading
from .config import SharedConfig

logger = logging.getLogger("quant_core")


def _has_values(layer: Any) -> bool:
    return offloading.is_stored(layer) if offloading.is_offloaded(layer) else not layer.weight.is_meta


def _require_unprotected(model: nn.Module, family: Family) -> None:
    reasons = [family.protects(layer.name, layer.shape) for layer in survey_linears(model)]
    if all(reasons):
        causes = " or ".join(sorted({str(reason) for reason in reasons}))
        raise QuantError(
            f"Only Linear layers can be quantized, and all of this model's are protected, as {causes}. To quantize "
            "some anyway, name them in the target_modules of a QuantizeConfig."
        )


class WeightReceiver:
    """The base of both receivers. It puts each packed weight on the device that the device_map names."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.sizes: dict[str, int] = {}
        """The bytes that each quantized weight will take, by its key."""
        self.device_map: Mapping[str, Any] = {"": CPU}
        self._for_disk: dict[str, Tensor] = {}
        """Weights that wait for the offload folder, which a quantizer learns of only when the load is over."""

    def layer(self, key: str) -> Any:
        return self.model.get_submodule(key.removesuffix(".weight"))

    def device_of(self, key: str) -> Any:
        """A device, or "disk"."""
        names = [name for name in self.device_map if not name or f"{key}.".startswith(f"{name}.")]
        return self.device_map[max(names, key=len)] if names else CPU

    def _put(self, key: str, weight: Tensor, device: Any) -> None:
        layer = self.layer(key)
        layer.weight = as_parameter(weight, torch.device(device), layer.weight.dtype, SizedTensor)
        layer.weight._is_hf_initialized = True  # Otherwise transformers fills it with random values.

    def finish(self) -> None:
        raise NotImplementedError


class FloatWeightReceiver(WeightReceiver):
    """Quantizes each float weight as it is read."""

    def __init__(
        self, model: nn.Module, config: SharedConfig, kept: Collection[str], tied: Collection[str] = ()
    ) -> None:
        """The model asks to keep the layers `kept` in float, and will tie the weights of the layers `tied`."""
        super().__init__(model)
        recipe, family = config.recipe(), identify(model.state_dict()).family or GENERIC
        if not any(part.target_modules for part in recipe.configs):
            _require_unprotected(model, family)
        self._config, self._plan = config, recipe.plan(model, family, kept, tied)
        self._plan.require_work()
        self._allowance = FloatAllowance(self._plan.work)
        self._waiting = {f"{decision.layer.name}.weight": decision for decision in self._plan.work}
        slots = ModuleSlots(model)
        for key, decision in self._waiting.items():
            layer, backend = decision.layer, decision.backend
            assert backend is not None
            backend.validate_environment()
            self.sizes[key] = backend.weight_bytes(layer.shape, layer.dtype)
            slots.replace(self.layer(key), backend.create_quantized_linear_shell(self.layer(key), layer.dtype))

    def take(self, key: str, value: Tensor) -> None:
        """If the layer goes to the disk, `value` is held until `finish`, so it should be mapped from its file."""
        if self.device_of(key) == "disk":
            self._for_disk[key] = value
        else:
            self._put(key, self._quantized(key, value, self.device_of(key)), self.device_of(key))

    def skip(self, key: str) -> None:
        """Fill the layer with zeros that take no memory, so that a load which has failed can run to its end."""
        layer = self.layer(key)
        layer.weight = as_parameter(layer.weight.new_zeros((), device=self.device_of(key)).expand(layer.weight.shape))
        layer.weight._is_hf_initialized = True

    def _quantized(self, key: str, value: Tensor, device: Any) -> Tensor:
        decision = self._waiting.pop(key)
        plan, layer, calibration = replace(self._plan, decisions=[decision]), decision.layer, self._config.calibration
        value = fitted(value.detach(), layer.shape, key).to(layer.dtype)
        check_finite(layer.name, value)
        if needs_protection(decision) and imbalance(sample_rows(value)) > UNBALANCED:
            # Only a few unbalanced layers may stay in float. Weights arrive one at a time and cannot be ranked, so the
            # first ones to arrive get that allowance.
            if self.device_of(key) != "disk" and self._allowance.spend_on(decision):
                self.layer(key).become_float()
                return value.clone()
            logger.warning("Quant Core: %s", unprotected_warning([layer.name]))
        inputs_of = None if calibration is None else calibration.inputs_for(plan, lambda *_: value)
        device = self._config.compute_device or torch.device(device)
        (result,) = run(plan, lambda *_: value, inputs_of, device, measure=False)
        if result.outcome.fallback or result.outcome.rounding not in (None, Rounding.CALIBRATED):
            logger.warning("Quant Core: %s: %s.", layer.name, result.outcome.note)
        trim_heap()
        return result.weight

    def finish(self) -> None:
        """Quantize what is left: the layers on the disk, and any that transformers has initialized itself."""
        if lost := [key for key in self._waiting if key not in self._for_disk and not _has_values(self.layer(key))]:
            raise QuantError(f"The checkpoint lacks {some(lost)}. Check that it belongs to this model.")
        for key in list(self._waiting):
            layer = self.layer(key)
            if not offloading.is_offloaded(layer):
                self._put(key, self._quantized(key, layer.weight, layer.weight.device), layer.weight.device)
                continue
            value = self._for_disk.pop(key) if key in self._for_disk else offloading.stored_weight(layer)
            weight = self._quantized(key, value, CPU)
            if self.device_of(key) == "disk":
                weight = offloading.on_disk(layer, weight)
            offloading.store_weight(layer, weight)
            self._put(key, weight, "meta")


class SavedWeightReceiver(WeightReceiver):
    """Takes the packed weights of a saved folder as they are."""

    def __init__(self, model: nn.Module, weights: Mapping[str, Tensor]) -> None:
        """`weights` are by the model's keys, and mapped from their files."""
        super().__init__(model)
        self.waiting: dict[str, Tensor] = {}
        slots = ModuleSlots(model)
        for key, weight in weights.items():
            old = self.layer(key)
            weight = self.waiting[key] = fitted(weight, tuple(old.weight.shape), key)
            if not takes_packed(old) or not is_packed(weight):
                raise QuantError(
                    f"{key} is quantized in the checkpoint, but the model's {type(old).__name__} cannot hold a "
                    "quantized weight. Check that the checkpoint belongs to this model."
                )
            self.sizes[key] = true_bytes(weight)
            slots.replace(old, packed_layer(old, as_parameter(weight, torch.device("meta"), old.weight.dtype)))

    def take(self, key: str) -> None:
        weight = self.waiting.pop(key)
        if self.device_of(key) == "disk":
            self._for_disk[key] = weight
            self._put(key, weight, "meta")
        else:  # Copied, because Windows cannot replace a file that a model keeps mapped.
            self._put(key, weight.clone(), self.device_of(key))

    def finish(self) -> None:
        """The layers on the disk are read from the folder itself."""
        for key, weight in self._for_disk.items():
            offloading.store_weight(self.layer(key), weight)
