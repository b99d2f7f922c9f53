"""Lazy weights stay in their file until they are quantized. Meanwhile a layer holds an empty placeholder."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from quant_core.tensor import as_parameter

Read = Callable[[], Tensor]


def placeholder(shape: tuple[int, ...], dtype: torch.dtype, read: Read) -> Tensor:
    """Return a tensor of NaN that takes no memory, and that carries the function which reads the real weight."""
    tensor: Any = torch.full((), torch.nan, dtype=dtype, device="cpu").expand(shape)
    tensor.quant_core_read = read
    return tensor


def reader_of(tensor: Tensor) -> Read:
    return getattr(tensor, "quant_core_read", lambda: tensor)


def set_lazy_weight(layer: Any, value: Tensor, dtype: torch.dtype) -> None:
    """Give the layer a placeholder as its weight. Reading the weight later gives `value` in this dtype."""
    read = reader_of(value)
    layer._parameters["weight"] = as_parameter(placeholder(tuple(value.shape), dtype, read))
    layer.quant_core_read = lambda: read().to(dtype)


def weight_of(layer: Any) -> Tensor:
    """Return the layer's real weight. A lazy one may be memory-mapped, and must not be written to."""
    return layer.quant_core_read() if is_lazy(layer) else layer.weight


def is_lazy(layer: Any) -> bool:
    return hasattr(layer, "quant_core_read")


def fill(layer: Any, weight: Tensor) -> None:
    layer._parameters["weight"] = as_parameter(weight)
    del layer.quant_core_read


def copy_out_of_file(model: nn.Module, replaced: Collection[nn.Module]) -> None:
    """Copy a lazily loaded model into memory, except for the weights of the layers that are `replaced`."""
    skipped = set(map(id, replaced))
    copies: dict[int, tuple[Tensor, Tensor]] = {}  # Tied tensors stay tied.
    for module in model.modules():
        groups: tuple[Any, Any] = (module._parameters, module._buffers)
        for group in groups:
            for name, tensor in group.items():
                if tensor is None or (name == "weight" and id(module) in skipped):
                    continue
                if id(tensor) not in copies:
                    copy = (weight_of(module) if name == "weight" else tensor).clone()
                    copies[id(tensor)] = (tensor, as_parameter(copy) if group is module._parameters else copy)
                group[name] = copies[id(tensor)][1]
        if id(module) not in skipped:
            vars(module).pop("quant_core_read", None)
