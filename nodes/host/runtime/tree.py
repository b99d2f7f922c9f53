"""Copies a patcher's module tree in its unpatched state, whichever of the patcher's clones is loaded."""

import functools
import re
import types
from collections import OrderedDict
from collections.abc import Iterable
from copy import copy as shallow_copy
from dataclasses import dataclass
from typing import Any

import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from quant_core.checkpoints.files import ALIGNMENT
from quant_core.errors import QuantError
from quant_core.layers import ModuleSlots
from quant_core.tensor import as_parameter, is_plain

from .host_layers import HostLayer, WidenedLayer, adopted_layers
from .reach import path_to
from .watch import stop_watching

_LOAD_STATE = re.compile(
    r"_v|_v_(signature|weight|bias|block\w*|relayout)|_comfy_graph|comfy_writable|"
    r"_pins?|_pin_\w+|_prefetch|seed_key|(weight|bias)_lowvram_function|"
    r"comfy_patched_weights|comfy_force_cast_weights|prev_comfy_cast_weights|dynamic_(vbars|pins|patchers)|"
    r"model_loaded_weight_memory|model_offload_buffer_memory|model_lowvram|lowvram_patch_counter|"
    r"current_weight_patches_uuid|adapter_ran|_compiled_call_impl"
)
"""Attributes that ComfyUI puts on a module while it loads it."""
_NO_GROUPS = (type, types.ModuleType, types.FunctionType, Tensor, ModelPatcher)


@dataclass(frozen=True)
class OriginalModel:
    """A model, and the backups in which its patchers keep what they have replaced. All clones share these."""

    model: nn.Module
    backups: tuple[dict[str, Any], dict[str, Any], dict[str, Any]]
    replaced_objects: dict[str, Any]

    @classmethod
    def of(cls, patcher: Any) -> "OriginalModel":
        backups = (patcher.backup, patcher.hook_backup, patcher.backup_buffers)
        return cls(patcher.model, backups, patcher.object_patches_backup)

    def true_tensor(self, key: str, current: Tensor) -> Tensor:
        """Return the tensor as it was before any patch, from the backups if it has been replaced."""
        weights, hooked, buffers = self.backups
        if key in weights:
            return weights[key].weight
        if key in hooked:
            return hooked[key][0]
        buffer = buffers.get(key, current)
        return buffer[-1] if isinstance(buffer, tuple) else buffer  # Some versions keep its module beside it.


def _is_load_state(owner: object, name: str) -> bool:
    """Return whether ComfyUI's loading set this attribute. Any `_v_` name counts on a layer, but not elsewhere."""
    return bool(_LOAD_STATE.fullmatch(name)) or (name.startswith("_v_") and hasattr(owner, "comfy_cast_weights"))


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple | set) else (value,)


class ModuleTree:
    """A new module tree. It shares tensor storage with its source, but no module and no Parameter."""

    def __init__(self, source: OriginalModel) -> None:
        self._source = source
        self._copies: dict[int, Any] = {}
        self._groups: dict[int, Any] = {}
        """The copies of plain objects that hold modules, such as the layers that ComfyUI multiplies as one."""
        self.model: Any = self._copy_module(source.model, "")
        self._originals = {id(copy): original for original, copy in self._copies.items()}
        self._replaced: list[nn.Module] = []
        self._earlier: dict[int, list[int]] = {}
        for module in self.model.modules():
            self._reset(module)
        self._relink()
        for module in self.model.modules():
            stop_watching(module)
        self._slots = ModuleSlots(self.model)
        for old, new in adopted_layers(self.model):
            self.replace(old, new)

    def _relink(self) -> None:
        """Point all references to modules, other than those from their parents, at this tree's copies."""
        for owner in (*self._groups.values(), *self.model.modules()):
            state = vars(owner)
            for name, value in state.items():
                if name not in ("_modules", "_parameters", "_buffers"):
                    state[name] = self.rebound(value)

    def _copy_module(self, module: nn.Module, prefix: str) -> nn.Module:
        if isinstance(module, WidenedLayer):
            module = vars(module)["original"]
        if id(module) in self._copies:
            return self._copies[id(module)]
        copy = self._copies[id(module)] = object.__new__(type(module))
        state = vars(copy)
        state.update({name: value for name, value in vars(module).items() if not _is_load_state(module, name)})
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
        # Another clone's bypass LoRA may wrap `forward`, so unwrap it. A removed patch leaves the class's own `forward`
        # as an instance attribute, bound to the old module, so delete that too.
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
                f"{key} is a {type(tensor).__name__}, which Quant Core cannot read. If it comes from another pack's "
                "loader, use Load Prequantized or ComfyUI's own loader. Otherwise update Quant Core."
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
        """Return the value with each source module in it, or method of one, replaced by this tree's copy."""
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
        return self._group(value)

    def _group(self, value: Any) -> Any:
        """A copy of a plain object that holds modules of the source. Anything else is left as it is."""
        if id(value) in self._groups:
            return self._groups[id(value)]
        if not hasattr(value, "__dict__") or isinstance(value, _NO_GROUPS):
            return value
        held = (item for member in vars(value).values() for item in _members(member))
        if not any(isinstance(item, nn.Module) and id(item) in self._copies for item in held):
            return value
        group = shallow_copy(value)
        self._groups[id(value)] = self._groups[id(group)] = group
        for name, member in vars(group).items():
            vars(group)[name] = None if _is_load_state(group, name) else self.rebound(member)
        return group

    def replace(self, old: nn.Module, new: nn.Module) -> None:
        if new is old:
            return
        self._slots.replace(old, new)
        vars(new).update({name: value for name, value in vars(old).items() if id(value) in self._groups})
        original = self._originals[id(new)] = self._originals.pop(id(old))
        # The old layer is held so that its id is not reused. The layers that it had replaced map to the new one too.
        self._replaced.append(old)
        earlier = self._earlier[id(new)] = [*self._earlier.pop(id(old), []), id(old)]
        self._copies.update(dict.fromkeys((original, *earlier), new))

    def require_separate(self) -> None:
        """Refuse a tree from which a layer of the source can still be reached. It would run, or stay in memory."""
        layers = {
            id(m): name for name, m in self._source.model.named_modules() if next(m.parameters(), None) is not None
        }
        if reference := path_to(self.model, layers):
            holder, target = reference
            raise QuantError(
                f"The model's {holder} refers to {layers[target] or 'the model'} in a way that Quant Core cannot "
                "copy, so the result would go on using the original model. If an earlier node patches the model, move "
                "it after this one. Otherwise this ComfyUI is newer than Quant Core supports, so update Quant Core."
            )

    def settle(self, device: torch.device, share: bool, align: bool = False) -> None:
        """Move every tensor to the device. Without `share`, float tensors get storage of their own.

        Hook LoRAs write into float weights in place, so two trees that may be hooked at once cannot share them. With
        `align`, tensors that are misaligned in a mapped file are copied too, so that no result depends on their offset.
        """
        self._relink()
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
