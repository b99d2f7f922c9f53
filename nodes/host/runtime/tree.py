"""Copy a patcher's module tree as it is with nothing applied, whichever of its clones happens to be loaded."""

import functools
import re
import types
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import comfy.utils
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from quant_core.checkpoints.files import ALIGNMENT
from quant_core.errors import QuantError
from quant_core.layers import ModuleSlots
from quant_core.tensor import as_parameter, is_plain

from .layers import HostLayer, adopted_layers

_LOAD_STATE = re.compile(
    r"_v|_v_(signature|weight|bias)|_pins?|_pin_\w+|_prefetch|seed_key|(weight|bias)_lowvram_function|"
    r"comfy_patched_weights|comfy_force_cast_weights|prev_comfy_cast_weights|dynamic_(vbars|pins|patchers)|"
    r"model_loaded_weight_memory|model_offload_buffer_memory|model_lowvram|lowvram_patch_counter|"
    r"current_weight_patches_uuid|quant_core_(bound|placed)|_compiled_call_impl"
)
"""Attributes that ComfyUI puts on a module while it loads it."""


@dataclass(frozen=True)
class Original:
    """A model, and the backups in which its patchers keep what they have replaced. All clones share these."""

    model: nn.Module
    backups: tuple[dict[str, Any], dict[str, Any], dict[str, Any]]
    replaced_objects: dict[str, Any]

    @classmethod
    def of(cls, patcher: Any) -> "Original":
        backups = (patcher.backup, patcher.hook_backup, patcher.backup_buffers)
        return cls(patcher.model, backups, patcher.object_patches_backup)

    def true_tensor(self, key: str, current: Tensor) -> Tensor:
        weights, hooked, buffers = self.backups
        if key in weights:
            return weights[key].weight
        return hooked[key][0] if key in hooked else buffers.get(key, current)


class Tree:
    """A new module tree. It shares tensor storage with its source, but no module and no Parameter."""

    def __init__(self, source: Original) -> None:
        self._source = source
        self._copies: dict[int, Any] = {}
        self.model: Any = self._copy_module(source.model, "")
        for module in self.model.modules():
            for name, value in vars(module).items():
                if name not in ("_modules", "_parameters", "_buffers"):
                    vars(module)[name] = self.rebound(value)
            self._reset(module)
        self._slots = ModuleSlots(self.model)
        self._originals = {id(copy): original for original, copy in self._copies.items()}
        for old, new in adopted_layers(self.model):
            self.replace(old, new)

    def _copy_module(self, module: nn.Module, prefix: str) -> nn.Module:
        if id(module) in self._copies:
            return self._copies[id(module)]
        copy = self._copies[id(module)] = object.__new__(type(module))
        state = vars(copy)
        state.update({name: value for name, value in vars(module).items() if not _LOAD_STATE.fullmatch(name)})
        if hasattr(module, "prev_comfy_cast_weights"):
            state["comfy_cast_weights"] = module.prev_comfy_cast_weights
        groups = {group: dict(state[group]) for group in ("_modules", "_parameters", "_buffers")}
        state.update(groups)
        for path, original in self._source.replaced_objects.items():
            if path.startswith(prefix) and "." not in (name := path.removeprefix(prefix)):
                holder = next((group for group in groups.values() if name in group), state)
                holder[name] = original
                if original is comfy.utils.ATTR_UNSET:
                    del holder[name]
        # Another clone's bypass LoRA wraps `forward`. Once removed, any such patch leaves the class's own behind.
        while hasattr(getattr(state.get("forward"), "__self__", None), "original_forward"):
            state["forward"] = state["forward"].__self__.original_forward
        if getattr(state.get("forward"), "__func__", None) is type(module).forward:
            del state["forward"]
        for name, child in groups["_modules"].items():
            groups["_modules"][name] = None if child is None else self._copy_module(child, f"{prefix}{name}.")
        for group in ("_parameters", "_buffers"):
            for name, tensor in groups[group].items():
                if tensor is not None:
                    groups[group][name] = self._copy_tensor(prefix + name, tensor, group == "_parameters")
        return copy

    def _copy_tensor(self, key: str, tensor: Tensor, is_parameter: bool) -> Tensor:
        tensor = self._source.true_tensor(key, tensor)
        if not is_plain(tensor) and not isinstance(tensor, QuantizedTensor):
            raise QuantError(
                f"{key} is a {type(tensor).__name__} from another pack's loader, which Quant Core cannot read. "
                "Load the model with a stock loader, or with Load Prequantized."
            )
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = as_parameter(tensor) if is_parameter else tensor.detach()
        return self._copies[id(tensor)]

    @staticmethod
    def _reset(module: nn.Module) -> None:
        state = vars(module)
        state.update({name: [] for name in ("weight_function", "bias_function") if hasattr(module, name)})
        if "current_patcher" in state:
            state["current_patcher"] = None
        if isinstance(module, HostLayer):
            module.adapter, module.hook_adapter, module.resident = None, None, False

    def rebound(self, value: Any) -> Any:
        """The value with each module of the source in it, or method of one, exchanged for the copy's."""
        if isinstance(value, nn.Module):
            return self._copies.get(id(value), value)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, self.rebound(value.__self__))
        if type(value) is functools.partial:
            return functools.partial(
                self.rebound(value.func), *self.rebound(value.args), **self.rebound(value.keywords)
            )
        if type(value) in (list, tuple, set):
            return type(value)(map(self.rebound, value))
        if type(value) in (dict, OrderedDict):
            return type(value)((key, self.rebound(item)) for key, item in value.items())
        return value

    def replace(self, old: nn.Module, new: nn.Module) -> None:
        if new is not old:
            self._slots.replace(old, new)
            original = self._originals[id(new)] = self._originals.pop(id(old))
            self._copies[original] = new

    def settle(self, device: torch.device, share: bool, align: bool = False) -> None:
        """Put every tensor on the device. Without `share`, float tensors get storage of their own.

        Hook LoRAs write into float weights in place, so two trees that may be hooked at once cannot share them.
        With `align`, so do those that lie misaligned in a mapped file, so that no result depends on a file's layout.
        """
        moved: dict[int, tuple[Tensor, Tensor]] = {}
        for module in self.model.modules():
            for group in (module._parameters, module._buffers):
                for name, tensor in group.items():
                    if tensor is None or tensor.is_meta:
                        continue
                    if id(tensor) not in moved:
                        own = not share or (align and tensor.data_ptr() % ALIGNMENT != 0)
                        new = tensor if isinstance(tensor, QuantizedTensor) else tensor.to(device, copy=own)
                        moved[id(tensor)] = (tensor, as_parameter(new, device) if group is module._parameters else new)
                    group[name] = moved[id(tensor)][1]
        self.model.device = device
