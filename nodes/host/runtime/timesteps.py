"""Extracts a patcher's time embedder as plain weights, and guards the low-rank layers that depend on it."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from quant_core.calibration.sweep import Embedder, timesteps
from quant_core.errors import QuantError
from quant_core.families import Modulation
from quant_core.layouts.low_rank import LOW_RANK
from quant_core.layouts.merged import base_of
from quant_core.support.devices import CPU
from quant_core.tensor import is_packed, unwrap

from .adapters import Patch, merged
from .model_facts import family_of, root_of
from .tree import OriginalModel

Patches = Mapping[str, Sequence[Patch]]
_TIMESTEPS_CHECKED = 256
_MOST_DROPPED = 0.01
"""The most error that a patch may add to the input of the low-rank layers. It is about the error of int8."""


def _modulation_of(patcher: Any) -> Modulation | None:
    """Return the family's modulation layers, unless this is a derived network, whose embedder may differ."""
    modulation, network = family_of(patcher).modulation, type(root_of(patcher.model)[0])
    return modulation if modulation and network.__name__ == modulation.network else None


def embedder_patches(patcher: Any, patches: Patches) -> Patches:
    """Those of the patches that change the time embedder."""
    modulation, prefix = _modulation_of(patcher), root_of(patcher.model)[1]
    keys = [prefix + key for key in modulation.embedder_keys] if modulation else []
    return {key: patches[key] for key in keys if patches.get(key)}


def embedder_of(patcher: Any, patches: Patches) -> Embedder | None:
    """The embedder with these patches merged in. None if the model has none that can be swept."""
    if (modulation := _modulation_of(patcher)) is None:
        return None
    (root, prefix), original, tensors = root_of(patcher.model), OriginalModel.of(patcher), {}
    present = dict(root.named_parameters())
    for key in (key for key in modulation.embedder_keys if key in present and not present[key].is_meta):
        tensor = original.true_tensor(prefix + key, present[key])
        tensors[key] = merged(prefix + key, tensor, patches.get(prefix + key, []), CPU)
    return Embedder(modulation, tensors) if f"{modulation.time.second}.weight" in tensors else None


def _fewest_directions(patcher: Any, modulation: Modulation) -> Tensor | None:
    """Return the `down` factor of the modulation layer with the lowest rank, or None if none is low-rank."""
    weights = (
        base_of(unwrap(weight))
        for key, weight in patcher.model.named_parameters()
        if is_packed(weight) and modulation.includes(key.removesuffix(".weight"))
    )
    return min((weight.parts["down"] for weight in weights if weight.layout == LOW_RANK), key=len, default=None)


def require_fitted_inputs(patcher: Any, patches: Patches) -> None:
    """Refuse patches on the time embedder whose effect the low-rank layers would drop."""
    modulation = _modulation_of(patcher)
    if modulation is None or not embedder_patches(patcher, patches):
        return
    if (down := _fewest_directions(patcher, modulation)) is None:
        return
    directions = down.to(CPU).float()

    def dropped_power(patches: Patches) -> float:
        if (embedder := embedder_of(patcher, patches)) is None:
            return 0.0
        inputs = embedder.inputs(timesteps(_TIMESTEPS_CHECKED))
        return ((inputs - inputs @ directions.T @ directions).square().sum() / inputs.square().sum()).item()

    if (added := dropped_power(patches) - dropped_power({})) > _MOST_DROPPED**2:
        raise QuantError(
            "A LoRA or a merge changes the model's time embedder, but the model's low_rank layers were made without "
            f"that change, and would lose much of it ({added**0.5:.0%} of their input). Apply the LoRA or merge to "
            "the original model before Auto Quantize, or quantize that model with stock_formats_only on."
        )
