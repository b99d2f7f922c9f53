"""Quantize a checkpoint into a file, one layer at a time."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..backends import Method, PackedBackend
from ..calibration import Calibration
from ..checkpoints import files, state
from ..checkpoints.foreign import mistaken_kind
from ..checkpoints.opening import Opened
from ..comfy_format.families import Identity, ReleasedLoader, identify
from ..comfy_format.prefixes import PATCHER
from ..errors import QuantError
from ..pipeline.loop import Outcome, run
from ..pipeline.report import Report
from ..pipeline.survey import survey_file
from ..planning import GENERIC, Layer, Plan, Recipe, preset_named
from ..planning.plan import make_plan
from ..support.devices import CPU
from ..tensor import as_parameter, true_bytes, wrap


def _plan(opened: Opened, model: Identity, recipe: Recipe, device: torch.device) -> Plan:
    hint = mistaken_kind([key for key in opened.tensors if key.startswith(model.prefix)])
    if hint or not model.matrices:
        raise QuantError(f"{opened.name} has no model's Linear layers to quantize.{hint or ' Choose another file.'}")
    # A name may be typed as the file has it. `Names.parse` itself drops ComfyUI's own prefixes.
    typed = "" if model.prefix.endswith(PATCHER) else model.prefix
    main, *rules = (
        replace(rule, targets=rule.targets.also_behind(typed), excludes=rule.excludes.also_behind(typed))
        for rule in (recipe.main, *recipe.rules)
    )
    preset = preset_named(model.family.preset) if model.family else GENERIC
    plan = make_plan(survey_file(opened.tensors, model), main, rules, preset, device, recipe.protect)
    plan.require_work()
    if not plan.work:
        raise QuantError(f"{opened.name} is already quantized. To start again, use `quant-core dequantize` first.")
    return plan


def _forms(plan: Plan, model: Identity) -> dict[str, Tensor]:
    """What each packed weight will look like, since the header goes first. Layers alike share one form."""

    @functools.cache
    def form(config: Method, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        return wrap(config.empty(shape, dtype))

    forms = {}
    for decision in plan.work:
        if not isinstance(decision.backend, PackedBackend):
            raise QuantError(f"{decision.method} cannot be written to a file from here. Use a built-in method.")
        forms[model.key_of(decision.layer.name)] = form(
            decision.backend.config, decision.layer.shape, decision.layer.dtype
        )
    return forms


def quantize_file(
    opened: Opened,
    path: Path,
    recipe: Recipe,
    device: torch.device = CPU,
    overwrite: bool = False,
    advance: Callable[[float], object] = lambda share: None,
    calibration: Calibration | None = None,
) -> Report:
    """`advance` is told what share of the work is done."""
    tensors, model = opened.tensors, identify(opened.tensors)
    plan = _plan(opened, model, recipe, device)

    def weight_of(layer: Layer, device: torch.device | None) -> Tensor:
        return tensors[model.key_of(layer.name)]

    inputs_of = calibration.inputs_for(plan, weight_of) if calibration else None
    packed = _forms(plan, model)
    forms = tensors | packed
    # The writer asks for the tensors in the file's order.
    decisions = {model.key_of(decision.layer.name): decision for decision in plan.work}
    in_order = replace(plan, decisions=[decisions[key] for key in forms if key in decisions])
    results, outcomes = run(in_order, weight_of, inputs_of, device), dict[str, Outcome]()
    total, done = sum(form.numel() for form in packed.values()), 0

    def final(key: str, form: Tensor) -> Tensor:
        nonlocal done
        if key not in packed:
            return form
        result = next(results)
        outcomes[result.decision.layer.name], done = result.outcome, done + form.numel()
        advance(done / total)
        return as_parameter(result.weight, CPU)

    loader, layers = ReleasedLoader(model, forms), [decision.layer for decision in plan.decisions]
    linears = [model.prefix + layer.name for layer in layers if not (layer.skip_reason or layer.is_table)]
    contents, entries = state.guarded(forms, loader, linears)
    files.write_file(path, contents, opened.metadata | entries, final, overwrite=overwrite)

    report = Report.of({layer.name: forms[model.key_of(layer.name)] for layer in layers}, forms.values())
    report.stock, report.facts = loader.opens, [loader.sentence("The file")]
    report.add_work(plan, outcomes, sum(map(true_bytes, tensors.values())))
    return report
