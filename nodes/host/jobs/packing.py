"""Quantizes a plan's layers into an entry of the store, and memory-maps the weights from there."""

import contextlib
import math
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.utils
import torch
from torch import Tensor

from quant_core.backends import PackedBackend
from quant_core.calibration import Calibration
from quant_core.pipeline.loop import Outcome, run
from quant_core.planning import Plan
from quant_core.solvers.hessians import Rounding
from quant_core.store.digests import changed_while_read
from quant_core.store.entry import Entry
from quant_core.store.weights import read_weights, write_weights
from quant_core.support.devices import advising_on_memory
from quant_core.tensor import as_parameter

from ..files.lazy_weights import is_lazy, weight_of
from ..files.store import ResultStores
from ..progress import Progress, progress
from .keys import release_pages
from .survey import PatcherSurvey


@dataclass(frozen=True)
class QuantizedWeights:
    """The new weights of a model's layers, with the outcome of quantizing each."""

    tensors: Mapping[str, Tensor]
    outcomes: Mapping[str, Outcome]
    notes: dict[str, Any]
    entry: Entry | None = None
    """The store entry that holds the weights, or None if they are in RAM."""

    @classmethod
    @advising_on_memory()
    def mapped_from(cls, entry: Entry) -> "QuantizedWeights":
        outcomes = {
            name: Outcome(error, Rounding[rounding] if rounding else None, fallback)
            for name, (error, rounding, fallback) in entry.notes["outcomes"].items()
        }
        tensors = read_weights(comfy.utils.load_torch_file(str(entry.path)), entry.notes["weights"])
        return cls(tensors, outcomes, entry.notes, entry)


def lazy_float_layers(surveyed: PatcherSurvey, plan: Plan) -> list[str]:
    """The layers that stay in float and are still in their file. They are stored beside the quantized ones."""
    return [d.layer.name for d in plan.decisions if not d.backend and is_lazy(surveyed.modules[d.layer.name])]


def pack(
    surveyed: PatcherSurvey,
    plan: Plan,
    calibration: Calibration | None,
    device: torch.device,
    results: ResultStores,
    key: str | None,
    started: float,
    notes: Mapping[str, Any] | None = None,
    show: Progress = lambda detail, share: None,
) -> QuantizedWeights:
    """Quantize the plan's layers, and store them under `key` with these notes. `started` is when the job began."""
    inputs_of = calibration.inputs_for(plan, surveyed.unpatched) if calibration else None
    in_float, outcomes, source_key = lazy_float_layers(surveyed, plan), dict[str, Outcome](), surveyed.key_for(plan)

    def weights() -> Generator[tuple[str, Tensor], None, None]:
        total, finished = sum(math.prod(decision.layer.shape) for decision in plan.work), 0
        with progress(len(plan.work)) as advance:
            show(f"0 of {len(plan.work)} layers", 0)
            for done in run(plan, surveyed.patched, inputs_of, device):
                outcomes[done.decision.layer.name] = done.outcome
                yield done.decision.layer.name, done.weight
                release(done.decision.layer.name)
                finished += math.prod(done.decision.layer.shape)
                show(f"{len(outcomes)} of {len(plan.work)} layers", finished / total)
                advance()
            for name in in_float:
                yield name, weight_of(surveyed.modules[name]).clone()
                release(name)
            if surveyed.key_for(plan) != source_key:
                raise changed_while_read("The model's or a LoRA's file")

    def release(name: str) -> None:
        release_pages(surveyed.modules[name].weight)
        if surveyed.origin.lazy_files:
            surveyed.origin.lazy_files.release_pages()

    def write(path: Path) -> dict[str, Any]:
        with contextlib.closing(weights()) as each:
            described = write_weights(path, len(plan.work) + len(in_float), size, each)
        listed = {
            name: [outcome.error, outcome.rounding.name if outcome.rounding else None, outcome.fallback]
            for name, outcome in outcomes.items()
        }
        return {**(notes or {}), "weights": described, "outcomes": listed}

    # Only the pack's own layouts can be rebuilt from a file.
    if plan.work and all(isinstance(decision.backend, PackedBackend) for decision in plan.work):
        packed = sum(map(surveyed.model.weight_bytes, plan.work))
        size = packed + sum(surveyed.modules[name].weight.nbytes for name in in_float)
        bits = 8 * packed / sum(decision.layer.shape[0] * decision.layer.shape[1] for decision in plan.work)
        if entry := results.put("model", key, f"{surveyed.name} {bits:.1f} bits", size, write, started):
            return QuantizedWeights.mapped_from(entry)
    in_ram = {name: as_parameter(weight, surveyed.patcher.offload_device) for name, weight in weights()}
    return QuantizedWeights(in_ram, outcomes, dict(notes or {}))
