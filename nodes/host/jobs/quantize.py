"""Quantize and dequantize a patcher, one layer at a time, into a new one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.model_management
import torch
from comfy_kitchen.tensor import QuantizedTensor

from quant_core.calibration import Calibration
from quant_core.checkpoints.cache import Cache
from quant_core.checkpoints.identity import SourceFiles
from quant_core.pipeline.report import Report
from quant_core.planning import Plan, Recipe, Rule, make_plan
from quant_core.support.devices import CPU, on_device_or_cpu
from quant_core.tensor import as_parameter

from ..describe import describe
from ..files.lazy_weights import copy_out_of_file, fill
from ..files.loading import load_lazily
from ..files.model_files import model_path
from ..files.stored_dtype import source_dtype
from ..progress import announce, progress
from ..runtime.adapters import Patch, merged, merged_dtype
from ..runtime.layers import packed_layer
from ..runtime.model import compute_dtype
from ..runtime.patcher import derive
from ..runtime.tree import Tree
from .budget import check_budget
from .identity import Sources
from .packing import Packing, Statistics
from .survey import Survey, survey

WORKING_BYTES_PER_WEIGHT = 24
"""The float32 weight, its decoded twin, and the solvers' temporaries."""


def _make_room(patcher: Any, device: torch.device) -> None:
    """Call this before the tree is copied: the copy would hold on to whatever ComfyUI then moves off the device."""
    if device.type != "cpu":
        largest = max((weight.numel() for weight in patcher.model.parameters()), default=0)
        comfy.model_management.free_memory(largest * WORKING_BYTES_PER_WEIGHT, device)


def _merge_into_float(tree: Tree, key: str, patches: Sequence[Patch], dtype: torch.dtype, device: torch.device) -> bool:
    """False if the tensor is quantized, and so has to keep its patches."""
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


def quantize(
    patcher: Any, recipe: Recipe, on_cpu: bool, calibration: Calibration | None = None, cache: Cache | None = None
) -> tuple[Any, Report]:
    def plan_of(found: Survey) -> Plan:
        def plan_for(main: Rule) -> Plan:
            return make_plan(found.layers, main, recipe.rules, found.preset, patcher.load_device, recipe.protect)

        plan = plan_for(recipe.main)
        plan.require_work()
        announce(f"Quantizing {len(plan.work)} layers")
        return replace(plan, warnings=[*check_budget(patcher, found, plan_for, recipe), *plan.warnings])

    return quantize_by(patcher, plan_of, on_cpu, calibration, cache)[:2]


def quantize_by(
    patcher: Any, plan_of: Callable[[Survey], Plan], on_cpu: bool, calibration: Statistics | None, cache: Cache | None
) -> tuple[Any, Report, Path | None]:
    """The new patcher, its report, and the file that its new weights are mapped from."""
    device, dtype = CPU if on_cpu else patcher.load_device, compute_dtype(patcher)
    _make_room(patcher, device)
    sources, found, patches = Sources(patcher), survey(patcher), dict(patcher.patches)
    tree, modules, keys, plan = found.tree, found.modules, found.keys, plan_of(found)
    stored = source_dtype(patcher)
    packing = Packing(patcher, found, plan, calibration, sources, device)
    copy_out_of_file(tree.model, [modules[name] for name in (*packing.kept, *(d.layer.name for d in plan.work))])
    kept = packing.run(cache)
    weights, outcomes = kept.value
    for name, weight in weights.items():
        if name in outcomes:
            tree.replace(modules[name], packed_layer(modules[name], weight))
            patches.pop(keys[name], None)
        else:
            fill(modules[name], weight)
    with progress(len(patches)) as advance:
        for key in sorted(patches):
            if _merge_into_float(tree, key, patches[key], dtype, device):
                del patches[key]
            advance()
    tree.model.quant_core_files = SourceFiles(
        [*sources.files.paths * (not sources.is_lazy), *filter(None, [kept.path])]
    )

    tree.model.quant_core_merged = {*getattr(patcher.model, "quant_core_merged", ()), *patcher.patches} - set(patches)
    tree.model.quant_core_calibrated, tree.model.quant_core_dtype = calibration is not None, stored

    result = derive(patcher, tree, patches)
    report = describe(result)
    report.add_work(plan, outcomes, patcher.size or comfy.model_management.module_size(patcher.model))
    if merged_count := len(patcher.patches) - len(patches):
        report.facts.append(f"Patches on {merged_count} tensors were merged in float before rounding.")
    if stored and dtype == torch.float32 and any(weight.dtype == dtype for weight in patcher.model.parameters()):
        report.facts.append(
            "The sizes are those in memory, where ComfyUI has widened this file's weights to float32. "
            "Against the file, the share is larger."
        )
    report.facts += kept.facts
    report.warnings += kept.warnings
    return result, report, kept.path


def load_and_quantize(
    name: str, recipe: Recipe, on_cpu: bool, calibration: Calibration | None, cache: Cache | None
) -> tuple[Any, Report]:
    source, facts = load_lazily(model_path("diffusion_models", name))
    patcher, report = quantize(source, recipe, on_cpu, calibration, cache)
    report.facts += facts
    return patcher, report
