"""Chooses each layer's method so that a file fits the size given with `--size-gb`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..calibration import Calibration, LayerRecord
from ..calibration.effect import Effects, safe_choices
from ..calibration.record import sample_rows
from ..checkpoints.opening import packed_if_fp8
from ..layouts.affine import BLOCK_FP8
from ..layouts.float8 import FP8
from ..layouts.microscaled import MXFP8
from ..planning import Plan, Recipe, Rule
from ..planning.allocation import LayerChoices
from ..planning.formats import W4A8, typical_noise
from ..planning.model import Model
from ..planning.plan import KEEP
from ..tensor import is_packed, true_bytes, unwrap
from .file_plan import FileModel

_FP8_ERROR, _W4A8_BITS = 0.027, 4.5
_HEADER_BYTES = 320
"""An upper bound on how much another method adds to a layer's header entries, besides twice its key's length."""


def _noise_in(weight: Tensor) -> float:
    """Return the typical error of a weight that is already quantized, as a share of its power, from its format."""
    weight = packed_if_fp8(weight)
    if not is_packed(weight):
        return 0.0
    if unwrap(weight).layout in (FP8, BLOCK_FP8, MXFP8):
        return _FP8_ERROR**2
    return typical_noise(W4A8) * 4 ** (_W4A8_BITS - 8 * true_bytes(weight) / weight.numel())  # 6 dB for each bit.


def _described(file: FileModel, plan: Plan, facts: Mapping[str, Any]) -> Model:
    """Describe the file before quantizing, with a header that is large enough for any choice of methods."""
    packed, plain = file.output(plan, facts), file.output(replace(plan, decisions=[]), facts)
    header = packed.size - sum(map(true_bytes, packed.forms.values()))
    header += sum(_HEADER_BYTES + 2 * len(file.keys[decision.layer.name]) for decision in plan.work)
    sizes = {layer.name: true_bytes(plain.forms[file.keys[layer.name]]) for layer in file.layers}
    return Model(file.layers, sizes, sum(map(true_bytes, plain.forms.values())) + header, file.family)


def plan_for_size(
    file: FileModel,
    recipe: Recipe,
    calibration: Calibration,
    budget: int,
    formats: Sequence[Rule],
    facts: Mapping[str, Any],
    device: torch.device,
    advance: Callable[[float], None],
) -> tuple[Plan, float]:
    """Return the plan and its predicted noise. `recipe.main` selects the layers. The budget includes the header."""
    layer_choices = LayerChoices.of(_described(file, file.plan(recipe, device), facts), recipe, [*formats, recipe.main])
    # The calibration knows nothing of an all-in-one checkpoint's encoders, so they get the main method.
    layer_choices = layer_choices.only(
        lambda name, c: c.rule.method == KEEP or c.rule in formats if name in file.own_names else c.rule == recipe.main
    )
    free = [layer for layer in file.layers if layer.name in layer_choices.choices and layer.name in file.own_names]
    source_noise = {
        x.name: noise for x in file.layers if x.name in file.own_names and (noise := _noise_in(file.stored(x)))
    }
    weighed = dict.fromkeys([*free, *(x for x in file.layers if x.name in source_noise and not x.skip_reason)])
    records = {x.name: LayerRecord(x, 0, None if x.is_table else sample_rows(file.weight_of(x))) for x in weighed}
    applied = calibration.applied_to(Calibration(records, 0, file.family.name))
    layer_choices = safe_choices(layer_choices, applied, device)
    layer_choices.require_fit(budget)
    effects = Effects(applied, records, device)
    layer_choices = layer_choices.weighed(
        lambda layer, choices: effects(layer, choices) if layer.name in records else [*choices], advance
    )
    allowed, inherited = budget, sum(effects.sensitivity(name) * source_noise.get(name, 0) for name in records)
    # The file's exact size is known only once it is laid out, so lower the budget until it fits.
    while True:
        chosen = layer_choices.allocate(allowed)
        plan = file.finished(layer_choices.plan({name: choice.rule for name, choice in chosen.items()}))
        if (excess := file.output(plan, facts).size - budget) <= 0:
            return plan, inherited + sum(choice.effect for choice in chosen.values())
        allowed -= excess
        layer_choices.require_fit(allowed)
