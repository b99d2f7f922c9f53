"""Recompute non-persistent buffers, which no file holds, for a model that was built on the meta device."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import QuantError, some
from ..support.devices import CPU


def _initialized(owner: Any, module: nn.Module, names: list[str], filling: int) -> list[Tensor]:
    duplicate = copy.deepcopy(module)
    for name in names:
        duplicate._buffers[name] = torch.full_like(module.get_buffer(name), filling, device=CPU)
    with CPU, torch.no_grad(), torch.random.fork_rng(devices=[]):
        owner._init_weights(duplicate)
    return [duplicate.get_buffer(name) for name in names]


def _computed(model: nn.Module, path: str, names: list[str]) -> dict[str, Tensor]:
    """Recompute a module's buffers with the `_init_weights` of a transformers model.

    It runs twice, on buffers filled with 0 and with 1. A buffer that differs between the runs was not computed, and is
    left out.
    """
    parts = path.split(".")
    above = (model.get_submodule(".".join(parts[:length])) for length in range(len(parts), -1, -1))
    owner, module = next((m for m in above if hasattr(m, "_init_weights")), None), model.get_submodule(path)
    if owner is None:
        return {}
    try:
        tries = [_initialized(owner, module, names, filling) for filling in (0, 1)]
    except (TypeError, AttributeError, RuntimeError):  # The `_init_weights` is another library's method of that name.
        return {}
    return {name: a for name, a, b in zip(names, *tries, strict=True) if not a.is_meta and torch.equal(a, b)}


def unsaved_buffers(model: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """Compute each non-persistent buffer that is on the meta device. Raises QuantError if one cannot be computed."""
    found, lost = [], []
    for path, module in model.named_modules():
        unsaved = {name: module._buffers.get(name) for name in sorted(module._non_persistent_buffers_set)}
        if names := [name for name, buffer in unsaved.items() if buffer is not None and buffer.is_meta]:
            values = _computed(model, path, names)
            found += [(module, name, value) for name, value in values.items()]
            lost += [f"{path}.{name}".lstrip(".") for name in names if name not in values]
    if lost:
        raise QuantError(
            f"The model's buffers {some(lost)} are on the meta device, and no file holds them. Give them their values "
            "before loading, or build the model with accelerate's init_empty_weights, which leaves buffers real."
        )
    return found
