"""Quantize a checkpoint into a file, one layer at a time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from . import files, guard, state
from .backends import PackedBackend
from .backends.packed import COMPUTE_DTYPES
from .calibration import Calibration, LayerRecord
from .calibration.record import summarize
from .checkpoint import Opened
from .devices import CPU, on_device_or_cpu
from .dialects.comfyui import COMFYUI
from .errors import QuantError
from .foreign import mistaken_kind
from .layouts import label
from .layouts.float8 import FP8
from .measure import check_finite, packing_error
from .packed import Packed
from .planning import GENERIC, TEXT_ENCODER, Decision, Rule, make_plan
from .planning.keys import Outline, outline
from .planning.presets import harm_warnings, preset_line
from .report import Report, Row
from .stock import is_unreleased, opens_with
from .tensor import is_packed, to_float, true_bytes, unwrap, wrap


@dataclass(frozen=True)
class Recipe:
    main: Rule
    rules: Sequence[Rule] = ()
    protect: bool = True


def _dtype(weight: Tensor) -> torch.dtype:
    return weight.dtype if weight.dtype in COMPUTE_DTYPES else torch.bfloat16


def _backend(decision: Decision) -> PackedBackend:
    if not isinstance(decision.backend, PackedBackend):
        raise QuantError(f"{decision.method} cannot be written to a file from here. Use a built-in method.")
    return decision.backend


def _forms(work: Mapping[str, Decision], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What each packed weight will look like, since the header goes first. Layers alike share one trial."""
    trials: dict[object, Tensor] = {}
    forms = {}
    for key, decision in work.items():
        config, dtype = _backend(decision).config, _dtype(tensors[key])
        kind = (config, decision.layer.shape, dtype)
        if kind not in trials:
            packed = config.pack(torch.ones(decision.layer.shape, dtype=dtype, device=CPU), dtype)
            trials[kind] = wrap(packed.map(lambda part: part.to("meta") if part.ndim else part))
            del packed
        forms[key] = trials[kind]
    return forms


def _pack(
    decision: Decision, weight: Tensor, record: LayerRecord | None, device: torch.device
) -> tuple[Packed, float, str]:
    is_float = not is_packed(weight) and weight.dtype in COMPUTE_DTYPES
    values = weight.to(device) if is_float else to_float(weight, torch.float32, device)
    check_finite(decision.layer.name, values)
    config, dtype = _backend(decision).config, _dtype(weight)
    packed, note = config.pack_calibrated(values, dtype, record.inputs) if record else (config.pack(values, dtype), "")
    return packed.to(CPU), packing_error(values, packed), note


def _stock_runs(weight: Packed) -> bool:
    """In its newest release. An older one fails with the name of a format that it lacks."""
    if weight.layout == FP8 and weight.parts["scale"].numel() > 1:
        return False
    return weight.layout in COMFYUI.layouts and not is_unreleased(weight)


def _guard(model: Outline, work: Mapping[str, Decision], forms: Mapping[str, Tensor]) -> guard.Guard | None:
    """None if ComfyUI's own loader reads the file rightly."""
    stock = all(_stock_runs(unwrap(form)) for form in forms.values() if is_packed(form))
    keys = [f"{model.prefix}{layer.name}.weight" for layer in model.layers if not (layer.obstacle or layer.is_table)]
    layer = next((key.removesuffix(".weight") for key in keys if key in state.store(key, forms[key])[0]), None)
    if model.preset is TEXT_ENCODER:
        last = forms.get("encoder.block.23.layer.1.DenseReluDense.wi_1.weight")
        llama = "model.layers.0.post_attention_layernorm.weight" in forms
        return None if stock and (llama or (last is not None and len(last) == 10240)) else guard.by_broken_header()
    halved = any(d.layer.width_is_read and _backend(d).config.narrows for d in work.values())
    if stock and not halved and not model.in_diffusers_names:
        return None
    # Behind a prefix ComfyUI would not see the decoy, and a model that it may not know needs none.
    if layer is not None and (model.prefix or (model.preset is GENERIC and not model.in_diffusers_names)):
        return guard.at_layer(layer, guard.MODEL_NODE)
    return guard.by_decoy()


def _opens_with(model: Outline, forms: Mapping[str, Tensor], stock: bool) -> str:
    own, theirs = (guard.MODEL_NODE, "Load Diffusion Model")
    if model.preset is TEXT_ENCODER:
        own, theirs = guard.ENCODER_NODE, "Load CLIP"
    return opens_with(forms.values(), stock, theirs, own, "The file")


def quantize_file(
    opened: Opened,
    path: Path,
    recipe: Recipe,
    device: torch.device = CPU,
    overwrite: bool = False,
    advance: Callable[[float], None] = lambda share: None,
    calibration: Calibration | None = None,
) -> Report:
    """`advance` is told what share of the work is done."""
    tensors, model = opened.tensors, outline(opened.tensors)
    hint = mistaken_kind([key for key in tensors if key.startswith(model.prefix)])
    if hint or not model.layers:
        raise QuantError(f"{opened.name} has no model's Linear layers to quantize.{hint or ' Choose another file.'}")
    plan = make_plan(model.layers, recipe.main, recipe.rules, model.preset if recipe.protect else None, device)
    decisions = {f"{model.prefix}{decision.layer.name}.weight": decision for decision in plan.decisions}
    work = {key: decision for key, decision in decisions.items() if decision.backend}
    if not work:
        raise QuantError(f"{opened.name} is already quantized. To start again, use `quant-core dequantize` first.")
    linears = {d.layer.name: tensors[key] for key, d in work.items() if not d.layer.is_table}
    records = calibration.match(linears) if calibration else {}
    notes: list[str] = []
    forms = tensors | _forms(work, tensors)
    protection = _guard(model, work, forms)
    outcomes: dict[str, tuple[float, str]] = {}
    total, done = sum(tensors[key].numel() for key in work), 0

    def final(key: str, form: Tensor) -> Tensor:
        nonlocal done
        if key not in work:
            return form
        job = functools.partial(_pack, work[key], tensors[key], records.get(work[key].layer.name))
        (packed, error, note), fallback = on_device_or_cpu(job, device)
        notes.append(note)
        outcomes[key], done = (error, ", ".join(filter(None, (note, fallback)))), done + form.numel()
        advance(done / total)
        return wrap(packed)

    contents, entries = guard.guarded(forms, protection)
    files.write_file(path, contents, opened.metadata | entries, final, overwrite=overwrite)

    rows = []
    for key, decision in decisions.items():
        method = decision.method or (label(unwrap(forms[key])) if is_packed(forms[key]) else "")
        error, note = outcomes.get(key, (None, decision.reason))
        rows.append(Row(decision.layer.name, decision.layer.shape, true_bytes(forms[key]), method, error, note))
    report = Report(rows, sum(map(true_bytes, forms.values())), sum(form.numel() for form in forms.values()))
    report.size_before = sum(map(true_bytes, tensors.values()))
    report.facts = [preset_line(model.preset, recipe.protect), _opens_with(model, forms, protection is None)]
    if calibration:
        report.facts.append(summarize(filter(None, notes)))
    report.warnings = plan.warnings + harm_warnings(model.preset, (decision.method for decision in work.values()))
    return report
