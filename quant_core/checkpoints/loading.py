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


def _without_prefix(tensors: dict[str, Tensor], wanted: Collection[str]) -> dict[str, Tensor]:
    prefix = max(reversed(KEY_PREFIXES), key=lambda prefix: sum(prefix + key in tensors for key in wanted))
    return {key.removeprefix(prefix): value for key, value in tensors.items()}


def takes_packed(layer: nn.Module) -> bool:
    """Return whether a packed layer can replace this one. Any other module gets the dequantized weight."""
    plain_table = isinstance(layer, nn.Embedding) and type(layer).forward is nn.Embedding.forward and not layer.max_norm
    return plain_table or (isinstance(layer, nn.Linear | QuantEmbedding) and has_stock_forward(layer))


def packed_layer(layer: Any, weight: QuantizedTensor) -> nn.Module:
    if isinstance(layer, nn.Embedding):
        return QuantEmbedding(weight, layer.padding_idx)
    method = QUANT_METHODS.get(unwrap(weight).method)
    return QuantLinear(weight, layer.bias, method.backend if method else "")


def _shaped_like(current: Tensor, value: Tensor, key: str) -> Tensor:
    """Fit a file's tensor to the model's shape.

    A packed weight that is reshaped is dequantized, so set its dtype first.
    """
    value = packed_if_fp8(value) if key.endswith(".weight") else value
    if is_packed(value) and value.ndim != current.ndim:
        value = as_parameter(value, dtype=current.dtype)
    return fitted(value, tuple(current.shape), key)


def load_prequantized(model: M, path: Location) -> M:
    """Fill `model`, which may be on the meta device. The file decides which Linear and Embedding layers are packed.

    Each tensor keeps the model's dtype and device. On an error the model is unchanged.
    """
    opened, current = open_checkpoint(path, fast=True), model.state_dict(keep_vars=True)
    tensors = _without_prefix(opened.tensors, current)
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
        tensors = {key: _shaped_like(current[key], value, key) for key, value in tensors.items() if key in current}

    buffers = unsaved_buffers(model)
    _fill(model, current, tensors)
    for module, name, value in buffers:
        module._buffers[name] = value
    if unused:
        logger.warning(
            "Quant Core: %s also holds %s, which the model does not use. They were ignored. If that is unexpected, "
            "check that the file belongs to this model.",
            opened.name,
            some(unused),
        )
    return model


def align_mapped(model: nn.Module) -> None:
    """Copy the float tensors that lie misaligned in a mapped file, as `from_pretrained` leaves them.

    A CPU matmul rounds differently depending on its weight's alignment. Without the copy, a model that is saved and
    loaded again would not give the same output.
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
    """Put the tensors into the model. Tied weights stay tied, unless the file holds different values for them."""
    loaded: dict[str, Tensor] = {}
    first: dict[int, Tensor] = {}  # The first value loaded for each of the model's tensors, by its id.
    for key in list(tensors):
        existing = current[key]
        # Copy, so that the model does not keep the file mapped. Windows cannot replace a mapped file.
        value = as_parameter(
            tensors.pop(key).clone(), CPU if existing.is_meta else existing.device, existing.dtype, SizedTensor
        )
        tied = first.setdefault(id(existing), value)
        loaded[key] = tied if tied is value or _is_same(tied, value) else value
    layers = []
    for key, existing in current.items():
        path, _, name = key.rpartition(".")
        layer, value = model.get_submodule(path), loaded.get(key, first[id(existing)])
        if is_packed(value) and name == "weight" and path and takes_packed(layer):
            layers.append((layer, value))
            continue
        if is_packed(value):
            value = as_parameter(to_float(value, existing.dtype))
        if name in layer._parameters:
            setattr(layer, name, value.requires_grad_(existing.requires_grad))
        else:
            setattr(layer, name, value.data)
    slots = ModuleSlots(model)
    for layer, weight in layers:
        packed = packed_layer(layer, weight)
        packed.weight = weight  # Assign the same object, so that a tied layer still shares it.
        slots.replace(layer, packed)
