"""The new weights of a patcher's layers, computed once and then mapped from a file."""

import contextlib
import functools
from collections.abc import Generator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, Protocol

import comfy.utils
import torch
from torch import Tensor

from quant_core.backends import PackedBackend
from quant_core.checkpoints.cache import Cache
from quant_core.checkpoints.results import read_weights, write_weights
from quant_core.kernels.measurements import device_name
from quant_core.pipeline.loop import InputsOf, Outcome, WeightOf, run
from quant_core.planning import Layer, Plan
from quant_core.solvers.error_feedback import Rounding
from quant_core.tensor import as_parameter

from ..files.lazy_weights import is_lazy, weight_of
from ..files.store import Job, Kept
from ..progress import progress
from ..runtime.adapters import merged
from .identity import Sources
from .survey import Survey

Weights = tuple[dict[str, Tensor], dict[str, Outcome]]


class Statistics(Protocol):
    """What packing needs of a calibration."""

    def digest(self) -> str: ...

    def inputs_for(self, plan: Plan, weight_of: WeightOf) -> InputsOf: ...


@dataclass(frozen=True)
class Packing:
    """The new weights of a survey's layers: those that the plan packs, and those that a lazy model keeps in float."""

    patcher: Any
    found: Survey
    plan: Plan
    calibration: Statistics | None
    sources: Sources
    device: torch.device

    @functools.cached_property
    def kept(self) -> list[str]:
        return [
            d.layer.name for d in self.plan.decisions if not d.backend and is_lazy(self.found.modules[d.layer.name])
        ]

    def _unpatched(self, layer: Layer, device: torch.device | None) -> Tensor:
        return weight_of(self.found.modules[layer.name])

    def _patched(self, layer: Layer, device: torch.device | None) -> Tensor:
        key, weight = self.found.keys[layer.name], self._unpatched(layer, device)
        return merged(key, weight, self.patcher.patches[key], device) if key in self.patcher.patches else weight

    def _weights(self, outcomes: dict[str, Outcome]) -> Generator[tuple[str, Tensor], None, None]:
        inputs_of = self.calibration.inputs_for(self.plan, self._unpatched) if self.calibration else None
        with progress(len(self.plan.work)) as advance:
            for done in run(self.plan, self._patched, inputs_of, self.device):
                name = done.decision.layer.name
                outcomes[name] = done.outcome
                yield name, done.weight
                self.sources.release(self.found.modules[name].weight)
                advance()
            for name in self.kept:
                yield name, weight_of(self.found.modules[name]).clone()
                self.sources.release(self.found.modules[name].weight)
        self.sources.check()

    def in_ram(self) -> Weights:
        outcomes: dict[str, Outcome] = {}
        return {
            name: as_parameter(weight, self.patcher.offload_device) for name, weight in self._weights(outcomes)
        }, outcomes

    def _size(self) -> int:
        packed = sum(d.backend.weight_bytes(d.layer.shape, d.layer.dtype) for d in self.plan.work if d.backend)
        return packed + sum(self.found.modules[name].weight.nbytes for name in self.kept)

    def _write(self, path: Path) -> dict[str, Any]:
        outcomes: dict[str, Outcome] = {}
        with contextlib.closing(self._weights(outcomes)) as weights:
            described = write_weights(path, len(self.plan.work) + len(self.kept), self._size(), weights)
        return {"weights": described, "outcomes": {name: astuple(outcome) for name, outcome in outcomes.items()}}

    @staticmethod
    def _read(path: Path, notes: dict[str, Any]) -> Weights:
        outcomes = {
            name: Outcome(error, used and Rounding(used), note)
            for name, (error, used, note) in notes["outcomes"].items()
        }
        return read_weights(comfy.utils.load_torch_file(str(path)), notes["weights"]), outcomes

    def run(self, cache: Cache | None) -> Kept[Weights]:
        if not self.plan.work:
            return Kept(self.in_ram(), None, [], [])
        if not all(isinstance(decision.backend, PackedBackend) for decision in self.plan.work):
            return Kept(self.in_ram(), None, ["Kept: in RAM, as another pack's backend makes these layers."], [])
        modules, keys = self.found.modules, self.found.keys
        with progress(0):
            identity = self.sources.identify(
                [[d.method, repr(d.backend and d.backend.config), d.layer.name, d.layer.dtype] for d in self.plan.work],
                [[modules[d.layer.name].weight, self.patcher.patches.get(keys[d.layer.name])] for d in self.plan.work],
                {name: modules[name].weight for name in self.kept},
                [device_name(self.device), self.calibration and self.calibration.digest()],
            )
            return Job("model", identity, self._size, self._write, self._read, self.in_ram).run(cache)
