"""Describes the input model of Auto Quantize. The description holds no module, so ComfyUI can move the weights."""

import functools
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from quant_core.calibration import Calibration
from quant_core.calibration.record import spread
from quant_core.calibration.sweep import Embedder
from quant_core.layouts.integer import INT8
from quant_core.pipeline.measure import relative_error
from quant_core.planning import Layer, Reason, Rule, formats
from quant_core.planning.formats import has_kernel
from quant_core.planning.model import Model
from quant_core.support.devices import on_device_or_cpu
from quant_core.tensor import is_packed, to_float, true_bytes, unwrap

from ...runtime.adapters import Patch, merged, pair_values
from ...runtime.model_facts import compute_dtype
from ...runtime.timesteps import embedder_of
from ..keys import is_merge, joined, key_of
from ..survey import PatcherSurvey, survey

_FINE_BITS = 7.9
"""A layer with fewer bits per weight is left as it is, because quantizing it again would add to its error."""
_LAYERS_SAMPLED = 8


@dataclass(frozen=True)
class SourceModel:
    """The model that Auto Quantize starts from, with its LoRAs and its cache keys."""

    patcher: Any
    name: str
    model: Model
    """The planner's view, in which layers of 8 bits may be quantized again."""
    blank: Calibration
    """A calibration that lists the layers but has no statistics yet."""
    embedder: Embedder | None
    """The time embedder with its LoRAs merged in, if the model has modulation layers that can be swept."""
    may_stay: frozenset[str]
    """The layers of 8 bits that int8 would make neither smaller nor faster."""
    coarse: tuple[str, ...]
    """The layers of fewer than 8 bits."""
    rounded_in: Mapping[str, list[Patch]]
    """By layer, the patches that must be merged into the weight before it is quantized."""
    keeps_adapters: bool
    adapter_bytes: int
    """The bytes of the LoRAs that stay separate from the quantized weights. They count in the result's size."""
    lora_strength: float
    """How far all patches move a typical weight, as a share of its norm."""
    weights_key: str | None
    key: str | None
    """A digest of the weights and of any merge with another model. A LoRA does not change it."""

    @classmethod
    def of(cls, patcher: Any, keep_adapters: bool = True) -> "SourceModel":
        surveyed = survey(patcher, keep_adapters)
        layers, may_stay, coarse, adapter_values = [], set(), [], 0
        for layer in surveyed.model.layers:
            weight, patches = surveyed.modules[layer.name].weight, patcher.patches.get(surveyed.keys[layer.name], ())
            adapter_values += pair_values(patches, layer.shape) if keep_adapters else 0
            if layer.is_quantized and not layer.skip_reason:
                if not is_packed(weight) or 8 * true_bytes(weight) < _FINE_BITS * math.prod(layer.shape):
                    layer = replace(layer, skip_reason=Reason.QUANTIZED)
                    coarse.append(layer.name)
                else:
                    layer = layer.as_source()
            if not layer.skip_reason and _gains_nothing_from_int8(surveyed, layer):
                may_stay.add(layer.name)
            layers.append(layer)
        merges = {key: [p for p in own if is_merge(p[1]) or p[2] != 1] for key, own in patcher.patches.items()}
        merges_key = key_of({key: merges[key] for key in sorted(merges) if merges[key]}, [x.shape for x in layers])
        return cls(
            patcher=patcher,
            name=surveyed.name,
            model=replace(surveyed.model, layers=layers),
            blank=surveyed.blank_calibration(),
            embedder=embedder_of(patcher, patcher.patches),
            may_stay=frozenset(may_stay),
            coarse=tuple(coarse),
            rounded_in={layer.name: patches for layer in layers if (patches := surveyed.rounded_in(layer.name))},
            keeps_adapters=keep_adapters,
            adapter_bytes=adapter_values * compute_dtype(patcher).itemsize,
            lora_strength=_lora_strength(surveyed),
            weights_key=(weights_key := surveyed.weights_key()),
            key=joined(weights_key, merges_key),
        )


def _gains_nothing_from_int8(surveyed: PatcherSurvey, layer: Layer) -> bool:
    patcher, weight = surveyed.patcher, surveyed.modules[layer.name].weight
    if not is_packed(weight):  # A LoRA on plain fp8 would be rounded away by ComfyUI, or widen the layer.
        is_fp8_alone = layer.is_fp8 and surveyed.keys[layer.name] not in patcher.patches
        return is_fp8_alone and (patcher.is_clip or not has_kernel(formats.INT8, patcher.load_device))
    if surveyed.rounded_in(layer.name) or not layer.is_fp8:
        return unwrap(weight).layout == INT8 and not surveyed.rounded_in(layer.name)
    runs_in_fp8 = not unwrap(weight).settings.get("full_precision") and has_kernel(Rule("fp8"), patcher.load_device)
    return patcher.is_clip or runs_in_fp8 or not has_kernel(formats.INT8, patcher.load_device)


def _lora_strength(surveyed: PatcherSurvey) -> float:
    patches, device = surveyed.patcher.patches, surveyed.patcher.load_device
    names = [
        x.name for x in surveyed.model.layers if surveyed.keys[x.name] in patches and not x.is_table and all(x.shape)
    ]

    def change(name: str, device: torch.device) -> float:
        key, weight = surveyed.keys[name], surveyed.modules[name].weight
        patched = merged(key, weight, patches[key], device)[: weight.shape[0], : weight.shape[1]]
        return relative_error(to_float(weight, patched.dtype, device), patched)

    sampled = [names[index] for index in spread(len(names), _LAYERS_SAMPLED)] if names else []
    changes = [on_device_or_cpu(functools.partial(change, name), device)[0] for name in sampled]
    return statistics.fmean(changes) if changes else 0.0
