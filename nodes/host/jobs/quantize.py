"""Quantizes a patcher, one layer at a time, into a new patcher."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import comfy.model_management
import torch
from comfy_kitchen.tensor import QuantizedTensor

from quant_core.calibration import Calibration
from quant_core.calibration.record import sample_rows
from quant_core.calibration.sweep import with_sweep
from quant_core.errors import QuantError, format_size
from quant_core.pipeline.imbalance import protect_unbalanced
from quant_core.pipeline.report import Report
from quant_core.planning import Names, Plan, Recipe
from quant_core.planning.formats import LOW_RANK
from quant_core.planning.model import Model
from quant_core.solvers.hessians import Rounding
from quant_core.store.folder import Store
from quant_core.support.devices import CPU, on_device_or_cpu
from quant_core.support.vocabulary import with_inputs
from quant_core.tensor import as_parameter

from ..describe import describe
from ..files.lazy_weights import copy_out_of_file, fill
from ..files.model_files import model_path
from ..files.model_loading import load_lazily
from ..files.store import ResultStores
from ..files.stored_dtype import source_dtype
from ..progress import announce, progress
from ..runtime.adapters import Patch, merged, merged_dtype
from ..runtime.host_layers import packed_layer
from ..runtime.model_facts import compute_dtype
from ..runtime.patcher import derive
from ..runtime.timesteps import embedder_of
from ..runtime.tree import ModuleTree
from .keys import joined, key_of
from .packing import QuantizedWeights, lazy_float_layers, pack
from .source_rounding import round_from_source_when_saved
from .survey import PatcherSurvey, survey

WORKING_BYTES_PER_WEIGHT = 24
"""The memory needed to quantize: the float32 weight, its decoded copy, and the solver's temporary tensors."""


def make_room(patcher: Any, device: torch.device) -> None:
    """Free enough VRAM to quantize the largest layer.

    Call this before the module tree is copied, or the copy would keep alive what ComfyUI moves off the GPU.
    """
    if device.type != "cpu":
        largest = max((weight.numel() for weight in patcher.model.parameters()), default=0)
        comfy.model_management.free_memory(largest * WORKING_BYTES_PER_WEIGHT, device)


def _merge_into_float(
    tree: ModuleTree, key: str, patches: Sequence[Patch], dtype: torch.dtype, device: torch.device
) -> bool:
    """Merge the patches into a float tensor. Return False, and do nothing, if the tensor is quantized."""
    path, _, name = key.rpartition(".")
    module: Any = tree.model.get_submodule(path)
    tensor = getattr(module, name)
    if isinstance(tensor, QuantizedTensor):
        return False
    dtype = merged_dtype(tensor, dtype)
    values, _ = on_device_or_cpu(lambda on: merged(key, tensor, patches, on).to(tensor.device, dtype), device)
    setattr(module, name, as_parameter(values) if name in module._parameters else values)
    if values.dtype != tensor.dtype or getattr(module, f"{name}_comfy_model_dtype", dtype).itemsize == 1:
        setattr(module, f"{name}_comfy_model_dtype", dtype)
    if name == "weight" and hasattr(module, "in_features"):
        module.out_features, module.in_features = values.shape
    return True


def attach(surveyed: PatcherSurvey, plan: Plan, weights: QuantizedWeights, device: torch.device) -> tuple[Any, Report]:
    """Return a new patcher with these weights, and its report. The patcher takes over the survey's module tree."""
    source, tree, origin, dtype = surveyed.patcher, surveyed.tree, surveyed.origin, compute_dtype(surveyed.patcher)
    if origin.lazy_files:
        copy_out_of_file(tree.model, [surveyed.modules[name] for name in weights.tensors])
    patches, rounded = (
        dict(source.patches),
        {surveyed.keys[name]: outcome for name, outcome in weights.outcomes.items()},
    )
    for name, weight in weights.tensors.items():
        if surveyed.keys[name] in rounded:
            tree.replace(surveyed.modules[name], packed_layer(surveyed.modules[name], weight))
            patches[surveyed.keys[name]] = surveyed.adapters.get(surveyed.keys[name], [])
        else:
            fill(surveyed.modules[name], weight)
    with progress(len(patches)) as advance:
        for key in sorted(patches):
            if not patches[key] or _merge_into_float(tree, key, patches[key], dtype, device):
                del patches[key]
            advance()
    merged_keys = {key for key, own in source.patches.items() if len(patches.get(key, ())) < len(own)}
    calibrated = {key for key, outcome in rounded.items() if outcome.rounding is Rounding.CALIBRATED}
    origin = replace(
        origin,
        dtype=source_dtype(origin),
        is_mapped=origin.is_mapped or weights.entry is not None,
        lazy_files=None,
        merged=origin.merged | merged_keys,
        calibrated=origin.calibrated.difference(rounded) | calibrated,
        entries=(*origin.entries, weights.entry) if weights.entry else origin.entries,
        from_source=origin.from_source.difference(rounded),
    )
    result = derive(source, tree, patches, origin)
    report = describe(result)
    report.add_work(plan, weights.outcomes, source.size or comfy.model_management.module_size(source.model))
    if merged_keys:
        report.facts.append(f"LoRAs or other patches on {len(merged_keys)} tensors were merged in before quantizing.")
    if origin.dtype and (report.size_before or 0) > 3 * report.parameters:  # A 16-bit file, mostly float32 in memory.
        report.facts.append(
            "These sizes are in memory, where ComfyUI has widened this file's weights to float32. "
            "Compared with the file on disk, the saving is smaller."
        )
    return result, report


def _check_budget(model: Model, recipe: Recipe, plan: Plan) -> list[str]:
    """Check the size that Fit to Memory promised, since its rules can be used on another model. Return warnings."""
    size, budget = model.size_under(plan), min((rule.budget for rule in recipe.rules if rule.budget), default=0)
    if not budget or size <= budget:
        return []
    if model.size_under(model.plan(replace(recipe, main=replace(recipe.main, excludes=Names())))) <= budget:
        return [
            f"exclude_modules makes the model {format_size(size)}, which is more than the {format_size(budget)} that "
            "Fit to Memory planned for. To stay within that size, give Fit to Memory a keep rule for those layers "
            "instead."
        ]
    raise QuantError(
        f"Fit to Memory made these rules for {format_size(budget)}, but this model would take {format_size(size)}. It "
        "has another weight_dtype or other LoRAs than the calibrated model, or one of the two is quantized already. "
        "Calibrate the model as it is loaded here, or an int8 copy of it, and run Fit to Memory again."
    )


@with_inputs("target_modules", "exclude_modules", protect_sensitive="turn protect_sensitive off")
def quantize(
    patcher: Any, recipe: Recipe, on_cpu: bool, calibration: Calibration | None = None, cache: Store | None = None
) -> tuple[Any, Report]:
    device, results = CPU if on_cpu else patcher.load_device, ResultStores(cache)
    make_room(patcher, device)
    surveyed = survey(patcher)
    plan = surveyed.model.plan(recipe, patcher.load_device)
    plan.require_work()
    plan = protect_unbalanced(plan, lambda layer: sample_rows(surveyed.unpatched(layer)))
    warnings = _check_budget(surveyed.model, recipe, plan)
    if calibration and not surveyed.origin.lazy_files and any(decision.method == LOW_RANK for decision in plan.work):
        # Sweep again, because the calibration may come from a fine-tune or lack a LoRA on the time embedder.
        calibration = with_sweep(calibration, embedder_of(patcher, patcher.patches))
    announce(f"Quantizing {len(plan.work)} layers")
    with progress(0):
        methods = [
            [d.layer.name, d.method, repr(d.backend.config if d.backend else None), d.layer.dtype] for d in plan.work
        ]
        settings = key_of(methods, lazy_float_layers(surveyed, plan), calibration.digest() if calibration else None)
        digest = surveyed.key_for(plan)
        key = joined(digest, settings)
        with results.locked(key):
            if entry := results.find("model", key):
                weights = QuantizedWeights.mapped_from(entry)
            else:
                weights = pack(surveyed, plan, calibration, device, results, key, time.time())
    result, report = attach(surveyed, plan, weights, device)
    round_from_source_when_saved(result, surveyed, plan, calibration, lambda again: again.key_for(plan), digest)
    report.storage, report.warnings[:0] = results.storage, warnings
    return result, report


def load_and_quantize(
    name: str, recipe: Recipe, on_cpu: bool, calibration: Calibration | None, cache: Store | None
) -> tuple[Any, Report]:
    source, facts = load_lazily(model_path("diffusion_models", name))
    patcher, report = quantize(source, recipe, on_cpu, calibration, cache)
    report.facts += facts
    return patcher, report
