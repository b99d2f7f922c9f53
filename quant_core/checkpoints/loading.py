"""Fill a module from a checkpoint of any dialect."""

import logging
from collections.abc import Collection
from typing import Any, TypeVar

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ..comfy_format.encoder_names import TOKENIZERS
from ..comfy_format.modules import has_stock_forward
from ..comfy_format.prefixes import KEY_PREFIXES
from ..errors import QuantError, some
from ..layers import ModuleSlots, QuantEmbedding, QuantLinear, fitted
from ..registry import QUANT_METHODS
from ..sources.base import is_mapped
from ..support.devices import CPU
from ..tensor import SizedTensor, as_parameter, is_packed, is_plain, to_float, unwrap
from .buffers import unsaved_buffers
from .files import ALIGNMENT
from .foreign import mistaken_kind, refuse_needed
from .opening import Location, naming, open_checkpoint, packed_if_fp8

M = TypeVar("M", bound=nn.Module)
logger = logging.getLogger("quant_core")


def _fitting(tensors: dict[str, Tensor], wanted: Collection[str]) -> dict[str, Tensor]:
    prefix = max(reversed(KEY_PREFIXES), key=lambda prefix: sum(prefix + key in tensors for key in wanted))
    return {key.removeprefix(prefix): value for key, value in tensors.items()}


def takes_packed(layer: nn.Module) -> bool:
    """Whether a packed layer can replace this one. Any other module gets the decoded weight."""
    plain_table = isinstance(layer, nn.Embedding) and type(layer).forward is nn.Embedding.forward and not layer.max_norm
    return plain_table or (isinstance(layer, nn.Linear | QuantEmbedding) and has_stock_forward(layer))


def packed_layer(layer: Any, weight: QuantizedTensor) -> nn.Module:
    if isinstance(layer, nn.Embedding):
        return QuantEmbedding(weight, layer.padding_idx)
    method = QUANT_METHODS.get(unwrap(weight).method)
    return QuantLinear(weight, layer.bias, method.backend if method else "")


def _like(current: Tensor, value: Tensor, key: str) -> Tensor:
    """A packed weight gets its dtype first, since one that was folded is decoded."""
    value = packed_if_fp8(value) if key.endswith(".weight") else value
    if is_packed(value) and value.ndim != current.ndim:
        value = as_parameter(value, dtype=current.dtype)
    return fitted(value, tuple(current.shape), key)


def load_prequantized(model: M, path: Location) -> M:
    """Fill `model`, which may be on the meta device. The file decides which Linear and Embedding layers are packed.

    Each tensor keeps the model's dtype and device. On an error the model is unchanged.
    """
    opened, current = open_checkpoint(path, fast=True), model.state_dict(keep_vars=True)
    tensors = _fitting(opened.tensors, current)
    opened.tensors.clear()  # So that each weight is freed once it is copied.
    with naming(opened.name):
        filled = {id(current[key]) for key in tensors if key in current}
        missing = [key for key, value in current.items() if key not in tensors and id(value) not in filled]
        unused = [key for key in tensors if key not in current and key not in TOKENIZERS]
        if missing:
            others = f" and also holds {some(unused)}" if unused else ""
            raise QuantError(
                f"It lacks {some(missing)}{others}. Check that it belongs to this model.{mistaken_kind(tensors)}"
            )
        modules = (name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Embedding))
        refuse_needed(unused, {name: is_packed(tensors.get(f"{name}.weight")) for name in modules})
        tensors = {key: _like(current[key], value, key) for key, value in tensors.items() if key in current}

    buffers = unsaved_buffers(model)
    _fill(model, current, tensors)
    for module, name, value in buffers:
        module._buffers[name] = value
    if unused:
        logger.warning("Quant Core: %s also holds %s, for which the model has no place.", opened.name, some(unused))
    return model


def align_mapped(model: nn.Module) -> None:
    """Copy the float tensors that lie misaligned in a mapped file, as `from_pretrained` leaves them.

    A CPU rounds a product differently by its weight's alignment. So the same model, saved and loaded again, would not
    give the same output.
    """
    for tensor in (*model.parameters(), *model.buffers()):
        is_dense = is_plain(tensor) and tensor.layout == torch.strided
        if is_dense and tensor.is_cpu and is_mapped(tensor) and tensor.data_ptr() % ALIGNMENT:
            tensor.data = tensor.detach().clone()


def _is_same(first: Tensor, second: Tensor) -> bool:
    if not (is_packed(first) and is_packed(second)):
        return not (is_packed(first) or is_packed(second)) and torch.equal(first, second)
    a, b = unwrap(first), unwrap(second)
    return (a.layout, a.settings, a.parts.keys()) == (b.layout, b.settings, b.parts.keys()) and all(
        torch.equal(x, y) for x, y in ((a.codes, b.codes), *((a.parts[name], b.parts[name]) for name in a.parts))
    )


def _fill(model: nn.Module, current: dict[str, Tensor], tensors: dict[str, Tensor]) -> None:
    """Tied weights stay tied, unless the file tells them apart, as when a head was quantized and its table was not."""
    loaded: dict[str, Tensor] = {}
    first: dict[int, Tensor] = {}  # By the tensor that it replaces.
    for key in list(tensors):
        like = current[key]
        # Copied, so that the model does not depend on a mapped file, which could then not be replaced on Windows.
        value = as_parameter(tensors.pop(key).clone(), CPU if like.is_meta else like.device, like.dtype, SizedTensor)
        twin = first.setdefault(id(like), value)
        loaded[key] = twin if twin is value or _is_same(twin, value) else value
    layers = []
    for key, like in current.items():
        path, _, name = key.rpartition(".")
        layer, value = model.get_submodule(path), loaded.get(key, first[id(like)])
        if is_packed(value) and name == "weight" and path and takes_packed(layer):
            layers.append((layer, value))
            continue
        if is_packed(value):
            value = as_parameter(to_float(value, like.dtype))
        if name in layer._parameters:
            setattr(layer, name, value.requires_grad_(like.requires_grad))
        else:
            setattr(layer, name, value.data)
    slots = ModuleSlots(model)
    for layer, weight in layers:
        packed = packed_layer(layer, weight)
        packed.weight = weight  # The very object, which a tied layer holds too.
        slots.replace(layer, packed)
