"""Choose the methods for a file of a given size."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..calibration import Calibration, LayerRecord
from ..calibration.record import sample_rows
from ..fitting.fit import Fit, exact_patterns, fit_to_memory
from ..planning import Decision, Layer, Names, Plan, Reason, Recipe, Rule
from ..planning.plan import KEEP
from ..tensor import true_bytes
from .file_plan import FileModel

_HEADER_BYTES = 320
"""The most that a layer's entries in the header grow by with another method, besides twice its key."""


def _for_file(calibration: Calibration, model: FileModel, probe: Plan, size: int) -> Calibration:
    """The calibration's statistics with the file's layers and sizes. ComfyUI may have held it in another dtype."""
    free = {d.layer.name: d.layer for d in probe.work if d.layer.name in model.own_names and not d.layer.is_table}
    shapes = {name: layer.shape for name, layer in free.items()}
    records = calibration.match_shapes(shapes, lambda name: sample_rows(model.weight_of(free[name])))
    planned = {decision.layer.name: decision for decision in probe.decisions}

    def record(layer: Layer) -> LayerRecord:
        kept = model.decoded_form(model.keys[layer.name])
        size = true_bytes(model.stored(layer) if kept is None else kept)
        if layer.name in records:
            return replace(records[layer.name], layer=layer, size=size)
        return LayerRecord(layer if planned[layer.name].backend else replace(layer, skip_reason=Reason.KEPT), size)

    layers = {layer.name: record(layer) for layer in model.layers}
    return replace(calibration, layers=layers, size=size, preset=model.preset.name)


def plan_for_size(
    model: FileModel,
    recipe: Recipe,
    calibration: Calibration,
    budget: int,
    formats: Sequence[Rule],
    facts: Mapping[str, Any],
    device: torch.device,
    advance: Callable[[float], None],
) -> tuple[Plan, Fit]:
    """`recipe.main` says which layers are free. The budget is for the whole file, with its header."""
    probe = model.plan(recipe, None)
    # The calibration knows nothing of an all-in-one checkpoint's encoders, so they get the main method.
    others = [d.layer.name for d in probe.work if d.layer.name not in model.own_names and not d.claimed]
    fixed = [Rule(recipe.main.method, targets=Names.parse("\n".join(exact_patterns(others))))] if others else []
    packed, plain = model.output(probe, facts), model.output(replace(probe, decisions=[]), facts)
    header = packed.size - sum(map(true_bytes, packed.forms.values()))
    header += sum(_HEADER_BYTES + 2 * len(model.keys[d.layer.name]) for d in probe.work)
    own = _for_file(calibration, model, probe, sum(map(true_bytes, plain.forms.values())) + header)
    own, allowed = own if recipe.protect else replace(own, preset=""), budget
    while True:
        fit = fit_to_memory(own, allowed, [*recipe.rules, *fixed], formats, device, advance)
        main = Rule(KEEP, excludes=recipe.main.excludes, fitted=True)
        plan = model.plan(replace(recipe, main=main, rules=fit.rules), device)
        # The layers that were never free keep the reason that they had.
        pairs = zip(plan.decisions, probe.decisions, strict=True)
        plan = replace(plan, decisions=[_explained(new, old) for new, old in pairs])
        if (excess := model.output(plan, facts).size - budget) <= 0:
            return plan, fit
        allowed -= excess


def _explained(new: Decision, old: Decision) -> Decision:
    if new.reason is not Reason.KEPT or old.claimed:
        return new
    return replace(new, reason=Reason.FITS, detail="") if old.backend else old
