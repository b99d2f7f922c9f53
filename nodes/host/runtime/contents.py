"""Prepares a patcher's tensors for saving, with its patches merged in."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from quant_core.checkpoints import state
from quant_core.errors import QuantError
from quant_core.layouts.merged import joined
from quant_core.support.devices import CPU, on_device_or_cpu
from quant_core.tensor import as_parameter, is_packed, is_plain, unwrap, wrap

from ..detection import ModelLoader
from .adapters import build_adapter, merged, merged_dtype, merged_shape
from .host_layers import is_linear
from .model_facts import compute_dtype
from .origin import RoundWith, origin_of
from .timesteps import require_fitted_inputs
from .tree import ModuleTree, OriginalModel


def _with_settings(tensors: dict[str, Tensor], object_patches: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
    """Return the tensors with the attention settings that a LoRA file has changed.

    Newer ComfyUIs store which attention implementation a block uses in a small module, which such a file can replace.
    """
    for path, module in object_patches.items():
        if path.startswith(prefix) and path.rpartition(".")[2] == "comfy_attention" and isinstance(module, nn.Module):
            own = path.removeprefix(prefix) + "."
            tensors = {key: value for key, value in tensors.items() if not key.startswith(own)}
            tensors |= module.state_dict(prefix=own)
    return tensors


class TensorsToSave:
    """A module's tensors as they will be saved. A patched one is only computed when its turn comes."""

    def __init__(self, patcher: Any, module: nn.Module, prefix: str) -> None:
        require_fitted_inputs(patcher, patcher.patches)
        self._patcher, self._prefix, self._origin = patcher, prefix, origin_of(patcher)
        self._originals = _with_settings(module.state_dict(), patcher.object_patches, prefix)
        self.linears = [name for name, layer in module.named_modules() if is_linear(layer)]
        self.forms = dict(self._originals)
        """The tensors to save. One that is not computed yet is a meta tensor with the final shape and dtype."""
        self._pending = {key for key in self.forms if prefix + key in patcher.patches}
        self._narrowed: set[str] = set()
        self.from_source: list[str] = []
        """The packed weights that are quantized again from their source, with their patches merged in."""
        self.adapted: list[str] = []
        """The packed weights that keep their codes, and are saved with their LoRAs' factors."""
        self.in_float: list[str] = []
        """The packed weights that are saved in float, because neither of those ways suits their patches."""
        for key in sorted(self._pending):
            self._choose_saved_form(key)

    def _choose_saved_form(self, key: str) -> None:
        """Choose how a patched tensor is saved. Quantizing a packed one again would mostly undo the patch."""
        tensor, name, dtype = self.forms[key], self._prefix + key, compute_dtype(self._patcher)
        patches = self._patcher.patches[name]
        shape = merged_shape(name, tensor, patches)
        if is_packed(tensor) and tensor.ndim == 2 and shape == tensor.shape:
            adapter = build_adapter(name, tensor, patches, dtype)
            if adapter is None:
                self._pending.remove(key)
                return
            if name in self._origin.from_source and self._round_with:
                self.from_source.append(key)
                return
            if adapter.up is not None and adapter.down is not None and not adapter.dense and not adapter.kroneckers:
                up, down = adapter.up.to(tensor.device), adapter.down.to(tensor.device)
                self.forms[key] = wrap(joined(unwrap(tensor), up, down))
                self._pending.remove(key)
                self.adapted.append(key)
                return
        if is_packed(tensor):
            self.in_float.append(key)
        self.forms[key] = torch.empty(shape, dtype=merged_dtype(tensor, dtype), device="meta")

    @functools.cached_property
    def _round_with(self) -> RoundWith | None:
        return self._origin.open_source() if self._origin.open_source else None

    @property
    def is_calibrated(self) -> bool:
        """Whether a calibration chose any of the codes that are saved."""
        packed = (key for key, form in self.forms.items() if isinstance(form, QuantizedTensor))
        return any(self._prefix + key in self._origin.calibrated for key in packed)

    def narrow(self, dtype: torch.dtype | None) -> None:
        """Convert float32 tensors back to the file's dtype where that is lossless. ComfyUI widens them on a CPU.

        A matrix with a merged LoRA is rounded to that dtype, as it would be on a GPU.
        """
        for key, tensor in self.forms.items():
            if not dtype or not is_plain(tensor) or tensor.dtype != torch.float32:
                continue
            is_pending = key in self._pending
            if tensor.ndim > 1 and (is_pending or self._prefix + key in self._origin.merged):
                fitting: torch.dtype | None = dtype
            else:  # Two encoders, or two parts of a file, may differ in type.
                kinds = () if is_pending else (dtype, torch.bfloat16, torch.float16)
                fitting = next((kind for kind in kinds if torch.equal(tensor.to(kind).float(), tensor)), None)
            if fitting:
                self.forms[key] = torch.empty(tensor.shape, dtype=fitting, device="meta")
                if not is_pending:
                    self._narrowed.add(key)

    def final(self, key: str) -> Tensor:
        """Compute the tensor that is written for this key."""
        if key in self._narrowed:
            return self._originals[key].to(self.forms[key].dtype)
        if key not in self._pending:
            return self.forms[key]
        return on_device_or_cpu(functools.partial(self._merge, key), self._patcher.load_device)[0]

    def _merge(self, key: str, device: torch.device) -> Tensor:
        tensor, patches = self._originals[key], self._patcher.patches[self._prefix + key]
        if key in self.from_source and self._round_with:
            return as_parameter(self._round_with(self._prefix + key, patches, device), CPU)
        return merged(self._prefix + key, tensor, patches, device).to(CPU, self.forms[key].dtype)


def state_for_stock_save(patcher: Any, prefix: str) -> dict[str, Tensor]:
    """Return the tensors for ComfyUI's own save nodes, or raise if ComfyUI could not load them again.

    Those nodes do not write the guard that stops a loader from misreading a file.
    """
    if patcher.is_clip:
        raise QuantError("This node cannot save a quantized text encoder. Use Save Quantized Text Encoder.")
    model = ModuleTree(OriginalModel.of(patcher)).model
    contents = TensorsToSave(patcher, model.get_submodule(prefix.rstrip(".")), prefix)
    if not ModelLoader(contents.forms, origin_of(patcher).metadata).opens:
        cause = "ComfyUI could not load this model again if this node saved it"
        if contents.adapted:
            cause = "The original model cannot be read, so saving with this node would weaken the LoRAs"
        raise QuantError(f"{cause}. Use Save Quantized Model, or put Dequantize Once before this node.")
    tensors = {}
    for key in contents.forms:
        tensors.update({name: part.detach().cpu() for name, part in state.store(key, contents.final(key))[0].items()})
    return tensors
