"""The ModelPatcher for models with packed layers. It is mixed into whichever patcher class the input has."""

import functools
import types
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import torch
from comfy.model_patcher import LowVramPatch, ModelPatcher
from comfy.patcher_extension import CallbacksMP
from torch import Tensor, nn

from quant_core.errors import QuantError
from quant_core.kernels.choice import warn_once
from quant_core.layouts.merged import MERGED, base_of, factors_of
from quant_core.tensor import as_parameter, is_packed, unwrap, wrap

from .adapters import Merger, Patch, build_adapter, lora_patch, merged, merged_shape, pair_values
from .contents import state_for_stock_save
from .generating import prepare_to_generate
from .host_layers import HostLayer, PackedBank, PackedLinear, WidenedLayer, is_linear
from .model_facts import component_of, compute_dtype
from .origin import Origin
from .redirect import CannotRedirect, redirected
from .timesteps import require_fitted_inputs
from .tree import ModuleTree, OriginalModel
from .watch import watch_adapters

_DENSE_BYTES_PER_WEIGHT = 12
"""A decoded float32 weight, a patch of that size, and their sum."""
_CACHED_HOOK_SETS = 4
CALLBACK_KEY = "quant_core"
_HOLDERS_OF_CODE = ("model_options", "wrappers", "callbacks", "attachments", "object_patches", "weight_wrapper_patches")


@dataclass
class _Binding:
    """Records which adapters a loaded model's layers hold. All clones of a patcher share it, with the model."""

    patches: object = None
    """Identifies the clone whose patches the adapters were built from."""
    placed: int = 0
    """The bytes of the adapters that are on the load device."""


_bindings: weakref.WeakKeyDictionary[nn.Module, _Binding] = weakref.WeakKeyDictionary()


def packed_layers(model: nn.Module) -> dict[str, HostLayer]:
    """The packed layers, by the key of their weight."""
    return {f"{name}.weight": layer for name, layer in model.named_modules() if isinstance(layer, HostLayer)}


def _packed_weight(layer: HostLayer) -> Tensor:
    return vars(layer).get("original", layer).weight


class PackedPatcher(ModelPatcher):
    """Hides the patches on packed weights from ComfyUI, which would requantize them, and binds them as adapters."""

    _all_patches: dict[str, list[Patch]] | None = None
    patches: dict[str, list[Patch]]

    @property
    def _binding(self) -> _Binding:
        return _bindings.setdefault(self.model, _Binding())

    @contextmanager
    def _packed_keys_hidden(self) -> Iterator[None]:
        if self._all_patches is not None:
            yield
            return
        packed, self._all_patches = packed_layers(self.model), self.patches
        self.patches = {key: patches for key, patches in self.patches.items() if key not in packed}
        # When ComfyUI loads and unloads, this flag means "on the device". To nodes such as Extract LoRA it means "the
        # patches are merged in", which is never true of a packed weight. So it is set only inside this block.
        for layer in packed.values():
            vars(layer)["comfy_patched_weights"] = layer.resident
        try:
            yield
        finally:
            for layer in packed.values():
                layer.resident = vars(layer).pop("comfy_patched_weights", False)
            self.patches, self._all_patches = self._all_patches, None

    def _patches_of(self, key: str) -> list[Patch]:
        return (self._all_patches or self.patches).get(key, [])

    def _unmerged(self, key: str, layer: HostLayer) -> list[Patch]:
        return [] if isinstance(layer, WidenedLayer) else self._patches_of(key)

    def model_size(self) -> int:
        """Return the size including the LoRA factors, which are on the device beside the packed weights."""
        size, patches = super().model_size(), self.patches
        # ComfyUI is loading the weights, and would count the LoRA factors as weights.
        if self._all_patches is not None:
            return size
        if getattr(self, "_pairs", (None, 0))[0] != self.patches_uuid:
            layers = packed_layers(self.model).items() if patches else ()
            self._pairs = (
                self.patches_uuid,
                sum(pair_values(patches.get(key, ()), layer.weight.shape) for key, layer in layers),
            )
        return size + self._pairs[1] * compute_dtype(self).itemsize

    def loaded_size(self) -> int:
        return super().loaded_size() + self._binding.placed

    def _is_bound(self) -> bool:
        return self._binding.patches == (self.patches_uuid, compute_dtype(self))

    def _bind(self) -> int:
        """Give each packed layer its adapter. Returns the memory that they need while the model runs."""
        dtype = compute_dtype(self)
        if not self._is_bound():
            require_fitted_inputs(self, self._all_patches or self.patches)
            self._unbind()
            for key, layer in packed_layers(self.model).items():
                patches = self._patches_of(key)
                if isinstance(layer, PackedLinear) and merged_shape(key, layer.weight, patches) != layer.weight.shape:
                    # Models tell from such a layer's shape which inputs they take.
                    self._put(key, WidenedLayer(layer, merged(key, layer.weight, patches).to(dtype)))
                elif not key.endswith("lm_head.weight"):
                    layer.adapter = build_adapter(key, layer.weight, patches, dtype, isinstance(layer, nn.Embedding))
            self._binding.patches = (self.patches_uuid, dtype)
            self._set_weight_functions()
        layers = packed_layers(self.model)
        adapted = [(layer.adapter, layer.weight.numel()) for layer in layers.values() if layer.adapter is not None]
        if adapted:
            watch_adapters(self.model)
        decoded = max((count for adapter, count in adapted if adapter.dense), default=0)
        return sum(adapter.nbytes for adapter, _ in adapted) + _DENSE_BYTES_PER_WEIGHT * decoded

    def _put(self, key: str, layer: nn.Module) -> None:
        parent, _, name = key.removesuffix(".weight").rpartition(".")
        self.model.get_submodule(parent)._modules[name] = layer

    def _place(self, device: torch.device) -> None:
        """Move the adapters to the device if it has memory to spare. ComfyUI cannot offload them piece by piece."""
        layers = packed_layers(self.model)
        adapters = [layer.adapter for layer in layers.values() if layer.adapter is not None]
        needed = sum(a.nbytes for a in adapters if a.tensors and a.tensors[0].device != device)
        spare = comfy.model_management.minimum_inference_memory()
        if needed and device != self.offload_device and self.get_free_memory(device) < needed + spare:
            warn_once(
                f"the LoRAs do not fit in the free memory of {device}, so they are copied there at every step, which "
                "is slower. Use fewer LoRAs or a smaller model."
            )
            device = self.offload_device
        self._binding.placed = sum(adapter.nbytes for adapter in adapters) if device == self.load_device else 0
        for layer in layers.values():
            layer.adapter = None if layer.adapter is None else layer.adapter.to(device)
        self._set_weight_functions()

    def _set_weight_functions(self) -> None:
        """An output head gets its patches as a weight function. On any other layer, one would apply them twice."""
        for key, layer in packed_layers(self.model).items():
            functions = [f for f in layer.weight_function if not isinstance(f, Merger | LowVramPatch)]
            if (isinstance(layer, nn.Embedding) or key.endswith("lm_head.weight")) and self._unmerged(key, layer):
                functions.insert(0, Merger(key, self._patches_of(key)))
            layer.weight_function = functions

    def _unbind(self) -> None:
        for key, layer in packed_layers(self.model).items():
            if isinstance(layer, WidenedLayer):
                vars(layer)["original"].bias = layer.bias
                self._put(key, vars(layer)["original"])
            layer.adapter = None
            layer.weight_function = [function for function in layer.weight_function if not isinstance(function, Merger)]
        self._binding.patches, self._binding.placed = None, 0

    def load(
        self, device_to: torch.device | None = None, lowvram_model_memory: float = 0, *args: Any, **kwargs: Any
    ) -> Any:
        reserved = self._bind()
        budget = max(lowvram_model_memory - reserved, 0.1) if lowvram_model_memory else 0
        with self._packed_keys_hidden():
            result = super().load(device_to, budget, *args, **kwargs)
        self._place(device_to or self.offload_device)
        return result

    def patch_model(self, *args: Any, **kwargs: Any) -> Any:
        model = super().patch_model(*args, **kwargs)
        if not self._is_bound():
            self._bind()
        return model

    def partially_load(self, device_to: torch.device, *args: Any, **kwargs: Any) -> Any:
        """Other packs replace this call with one that places each layer itself, and never calls `load`."""
        was_bound = self._is_bound()
        loaded = super().partially_load(device_to, *args, **kwargs)
        for layer in packed_layers(self.model).values():
            layer.resident = vars(layer).pop("comfy_patched_weights", layer.resident)
        if was_bound:
            self._set_weight_functions()
        else:
            self._bind()
            self._place(device_to)
        return loaded

    def partially_unload(self, device_to: torch.device, memory_to_free: float = 0, *args: Any, **kwargs: Any) -> Any:
        """Unload the adapters last, because they are small and every step would have to copy them back."""
        with self._packed_keys_hidden():
            freed = super().partially_unload(device_to, memory_to_free, *args, **kwargs)
        placed = self._binding.placed
        self._place(self.load_device if placed and freed >= memory_to_free else self.offload_device)
        return freed + placed - self._binding.placed

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> Any:
        if unpatch_weights:
            self._unbind()
            for layer in packed_layers(self.model).values():
                layer.resident = False
        return super().unpatch_model(device_to, unpatch_weights)

    def patch_weight_to_device(
        self,
        key: str,
        device_to: torch.device | None = None,
        inplace_update: bool = False,
        return_weight: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor | None:
        path, _, name = key.rpartition(".")
        layer = self.model.get_submodule(path)
        if isinstance(layer, HostLayer) and name == "weight":
            if return_weight:
                return merged(key, _packed_weight(layer), self._patches_of(key), device_to)
            if not self._is_bound():
                self._bind()
            return None
        if isinstance(layer, HostLayer) and return_weight and key in self.backup:
            return getattr(layer, name)  # The bias, which does hold its patches.
        return super().patch_weight_to_device(key, device_to, inplace_update, return_weight, *args, **kwargs)

    def get_key_patches(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        key_patches = super().get_key_patches(*args, **kwargs)
        for key, layer in packed_layers(self.model).items():
            if key in key_patches and isinstance(layer, WidenedLayer):
                key_patches[key][0] = (_packed_weight(layer), *key_patches[key][0][1:])
        return key_patches

    def get_combined_hook_patches(self, hooks: Any) -> dict[str, list[Patch]]:
        packed = packed_layers(self.model)
        return {key: value for key, value in super().get_combined_hook_patches(hooks).items() if key not in packed}

    def patch_hooks(self, hooks: Any) -> None:
        super().patch_hooks(hooks)
        layers, hooked = packed_layers(self.model), super().get_combined_hook_patches(hooks)
        if hooked:
            watch_adapters(self.model)
        # Positive and negative prompts may have different hooks, which then alternate at every step.
        cache = self.__dict__.setdefault("_hook_adapters", {})
        cache_key = (self.patches_uuid, *((key, patch[0], id(patch[1])) for key in hooked for patch in hooked[key]))
        if cache_key not in cache:
            require_fitted_inputs(
                self, {key: self._patches_of(key) + hooked.get(key, []) for key in {*self.patches, *hooked}}
            )
            if len(cache) >= _CACHED_HOOK_SETS:
                cache.clear()
            dtype = compute_dtype(self)
            built = {
                key: build_adapter(
                    key, m.weight, self._unmerged(key, m) + hooked[key], dtype, isinstance(m, nn.Embedding)
                )
                for key, m in layers.items()
                if key in hooked
            }
            # `hooked` is stored too, so that no other object can reuse the ids in the cache key.
            placed = {key: adapter.to(layers[key].weight.device) for key, adapter in built.items() if adapter}
            cache[cache_key] = (placed, hooked)
        for key, layer in layers.items():
            layer.hook_adapter = cache[cache_key][0].get(key)

    def clear_cached_hook_weights(self) -> None:
        super().clear_cached_hook_weights()
        self.__dict__.pop("_hook_adapters", None)

    def unpatch_hooks(self, *args: Any, **kwargs: Any) -> None:
        super().unpatch_hooks(*args, **kwargs)
        if not self.is_dynamic():  # A dynamic patcher leaves `current_hooks` as it is, so its hook adapters must stay.
            for layer in packed_layers(self.model).values():
                layer.hook_adapter = None

    def model_state_dict_for_saving(self, model: nn.Module | None = None, prefix: str = "") -> dict[str, Tensor]:
        return state_for_stock_save(self, prefix)


@functools.cache
def _mixed(base: type) -> type:
    if issubclass(base, PackedPatcher):
        return base
    return PackedPatcher if base is ModelPatcher else type(f"Packed{base.__name__}", (PackedPatcher, base), {})


def _unmixed(cls: type) -> type:
    if cls is PackedPatcher:
        return ModelPatcher
    return cls.__bases__[1] if cls.__bases__[0] is PackedPatcher else cls


def _restore_class(original: Any, clone: Any) -> None:
    """Make a clone a PackedPatcher again. ComfyUI makes clones for compiling and for hooks as plain patchers."""
    clone.__class__ = _mixed(clone.__class__)
    clone.size = original.size  # Without the LoRA pairs, which the clone adds itself.


def _fresh_patcher(
    source: OriginalModel,
    cls: type,
    load_device: torch.device,
    offload_device: torch.device,
    disable_dynamic: bool = False,
) -> Any:
    """ComfyUI calls this where it would otherwise load the float file again."""
    tree = ModuleTree(source)
    tree.settle(offload_device, share=False)
    fresh = (ModelPatcher if disable_dynamic else cls)(tree.model, load_device, offload_device)
    if packed_layers(tree.model):
        fresh.__class__ = _mixed(fresh.__class__)
    return fresh


def _captured(value: Any) -> list[Any]:
    """Return the objects that a patch object refers to, one level deep."""
    if isinstance(value, nn.Module):
        return list(value.modules())
    if isinstance(value, types.MethodType):
        return [value.__self__, *_captured(value.__func__), *_captured(value.__self__)]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    cells = [cell.cell_contents for cell in getattr(value, "__closure__", None) or () if cell != types.CellType()]
    return cells + list(getattr(value, "__dict__", {}).values())


def _redirected_patches(holder: Any, old_model: nn.Module, tree: ModuleTree, new_patcher: object) -> dict[str, Any]:
    """Return the holder's attributes that contain other nodes' code, redirected from the old model to the tree."""

    def successor(value: Any) -> Any:
        if isinstance(value, ModelPatcher):
            return new_patcher if value.model is old_model else value
        has_weights = isinstance(value, nn.Module) and next(value.parameters(), None) is not None
        return tree.rebound(value) if has_weights else value

    try:
        return redirected({name: getattr(holder, name) for name in _HOLDERS_OF_CODE}, successor)
    except CannotRedirect as error:
        raise QuantError(
            "The input model has a step cache, such as TeaCache, or another patch that is tied to its layers. Move "
            "the node that adds the patch so that it comes after this one."
        ) from error


def open_tree(patcher: Any) -> ModuleTree:
    """Return a copy of the patcher's module tree. Raise if its patches would go on calling the original."""
    require_fitted_inputs(patcher, patcher.patches)  # In a copy the patches are merged, and can no longer be checked.
    tree = ModuleTree(OriginalModel.of(patcher))
    cause = ""
    if "torch_compile_kwargs" in patcher.model_options:
        cause = "is compiled"
    elif patcher.get_additional_models_with_key("multigpu"):
        cause = "is spread over several GPUs"
    elif any(patcher.injections.values()):
        cause = "has a bypass LoRA or another injected patch"
    originals = {id(module) for module in patcher.model.modules() if any(map(is_linear, module.modules()))}
    for name, value in patcher.object_patches.items():
        held = _captured(tree.rebound(value))
        if any(id(getattr(item, "__self__", item)) in originals for item in held):
            cause = cause or f"has a patch on {name} that is tied to its layers"
    if cause:
        raise QuantError(f"The input {cause}. Move the node that does this so that it comes after this one.")
    tree.require_separate()
    _redirected_patches(patcher, patcher.model, tree, object())  # A trial, so that a refusal comes before the work.
    return tree


def _detach_saved_loras(tree: ModuleTree) -> dict[str, list[Patch]]:
    """Remove the LoRA factors that a file held beside its weights, and return them as ordinary patches."""
    patches = {}
    for key, layer in packed_layers(tree.model).items():
        if is_packed(layer.weight) and (weight := unwrap(layer.weight)).layout == MERGED:
            patches[key] = [lora_patch(*factors_of(weight))]
            layer.weight = as_parameter(wrap(base_of(weight)))
    return patches


def derive(
    patcher: Any, tree: ModuleTree, patches: dict[str, list[Patch]], origin: Origin, in_place: bool = False
) -> Any:
    """Return a patcher like the given one for this module tree. It keeps nothing of the old tree alive.

    With `in_place` no tensor is copied, which is safe only if the given patcher is never used again.
    """
    saved = _detach_saved_loras(tree)
    # A text encoder's hooks stay applied after it has run, so its tensors are not shared.
    share, align = in_place or not patcher.is_clip, not in_place and patcher.load_device.type == "cpu"
    tree.settle(patcher.offload_device, share, align)
    tree.model.quant_core = origin
    new = patcher.clone(model_override=(tree.model, ({}, {}, {}, set())))
    new.size, new.parent = 0, None
    new.hook_backup, new.cached_hook_patches, new.current_hooks = {}, {}, None
    new.clone_base_uuid, new.patches_uuid = uuid.uuid4(), uuid.uuid4()
    new.patches = {key: [*saved.get(key, ()), *patches.get(key, ())] for key in saved | patches}
    new.object_patches = tree.rebound(new.object_patches)
    vars(new).update(_redirected_patches(new, patcher.model, tree, new))
    base = new.__class__ = _unmixed(type(new))
    new.cached_patcher_init = (_fresh_patcher, (OriginalModel.of(new), base, new.load_device, new.offload_device))
    new.remove_callbacks_with_key(CallbacksMP.ON_CLONE, CALLBACK_KEY)
    if layers := packed_layers(tree.model):
        new.__class__ = _mixed(base)
        new.add_callback_with_key(CallbacksMP.ON_CLONE, CALLBACK_KEY, _restore_class)
        for layer in layers.values():
            if isinstance(layer, PackedLinear | PackedBank):
                layer.weight_only = component_of(new).float_activations
        if new.is_clip:
            prepare_to_generate(tree.model, new.load_device)
    return new
