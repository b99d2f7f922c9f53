"""Statistics for the modulation layers, from a sweep of the time embedder in place of samples.

A layer that sees only the timestep gets inputs that lie on one curve. Sampling shows a few points of it, but the
embedder alone gives all of it, at next to no cost. A solver can then trust these statistics fully.
"""

import functools
import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ..families import Mlp, Modulation
from ..solvers.hessians import EVERY_INPUT, Hessian
from ..support.cancel import check_cancel
from .record import SAMPLE_TOKENS, Calibration

POINTS = 4096
"""The fastest sinusoid has 159 periods over all timesteps, so each period gets 16 points or more."""
_POINTS_PER_COLUMN = 4
"""Where the prompt or the guidance has a say, the inputs fill every direction, and more points are needed."""
_BATCH = 1024
_LONGEST_PERIOD = 10_000
_USUAL_GUIDANCE, _MOST_GUIDANCE = 10, 100
"""ComfyUI's nodes take a guidance of up to 100. Most points go to the values that people use."""
_OTHER_PROMPTS = 0.5
"""The noise that is added to known pooled outputs, as a share of their size. It stands for all other prompts."""


def _uniform(count: int, generator: torch.Generator) -> Tensor:
    return torch.rand(count, generator=generator, dtype=torch.float32, device="cpu")


def timesteps(count: int) -> Tensor:
    """Return Chebyshev points from 0 to 1. They are denser near both ends, where a fit is otherwise worst."""
    return (1 - torch.linspace(0, math.pi, count, dtype=torch.float32, device="cpu").cos()) / 2


@dataclass(frozen=True, eq=False)
class Embedder:
    """The part of a model that turns the timestep into the input of its modulation layers."""

    modulation: Modulation
    tensors: Mapping[str, Tensor]
    """By their keys in the model, in float32 on the CPU, with any LoRA merged in."""

    def _has(self, mlp: Mlp | None) -> bool:
        return mlp is not None and f"{mlp.first}.weight" in self.tensors

    @property
    def width(self) -> int:
        return len(self.tensors[f"{self.modulation.time.second}.weight"])

    @property
    def sees_only_time(self) -> bool:
        return not self._has(self.modulation.guidance) and not self._has(self.modulation.pooled)

    def _run(self, mlp: Mlp, x: Tensor) -> Tensor:
        def linear(name: str, x: Tensor) -> Tensor:
            return functional.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

        return linear(mlp.second, functional.silu(linear(mlp.first, x)))

    def _input_width(self, mlp: Mlp) -> int:
        return self.tensors[f"{mlp.first}.weight"].shape[1]

    def _embedded(self, mlp: Mlp, values: Tensor) -> Tensor:
        half = self._input_width(mlp) // 2
        frequencies = _LONGEST_PERIOD ** -(torch.arange(half, dtype=torch.float32, device="cpu") / half)
        angles = self.modulation.scale * values[:, None] * frequencies
        return self._run(mlp, torch.cat([angles.cos(), angles.sin()], dim=1))

    def _random_guidance(self, mlp: Mlp, count: int, generator: torch.Generator) -> Tensor:
        """Embed random guidance values. Some are left out, as FluxDisableGuidance leaves them out."""
        kind = _uniform(count, generator)
        values = _uniform(count, generator) * torch.where(kind < 0.8, _USUAL_GUIDANCE, _MOST_GUIDANCE)
        return torch.where(kind[:, None] < 0.05, 0, self._embedded(mlp, values))

    def _random_prompts(self, mlp: Mlp, count: int, known: Tensor | None, generator: torch.Generator) -> Tensor:
        """Embed random pooled text embeddings, which are drawn around the `known` ones if there are any.

        Otherwise they are unit noise, like the output of a layer norm. A few are all zeros, as empty prompts can be.
        """
        width = self._input_width(mlp)
        pooled = torch.randn(count, width, generator=generator, dtype=torch.float32, device="cpu")
        if known is not None and known.any():
            drawn = known[torch.randint(len(known), (count,), generator=generator, device="cpu"), :width].float()
            pooled = drawn + pooled * (_OTHER_PROMPTS * known.float().square().mean().sqrt())
        return self._run(mlp, torch.where(_uniform(count, generator)[:, None] < 0.05, 0, pooled))

    @torch.no_grad()
    def inputs(self, times: Tensor, pooled: Tensor | None = None, seed: int = 0) -> Tensor:
        """The layers' input at each timestep. All else that the embedder takes is drawn at random for each."""
        parts, generator = self.modulation, torch.Generator("cpu").manual_seed(seed)
        total = self._embedded(parts.time, times)
        if parts.guidance and self._has(parts.guidance):
            total += self._random_guidance(parts.guidance, len(times), generator)
        if parts.pooled and self._has(parts.pooled):
            total += self._random_prompts(parts.pooled, len(times), pooled, generator)
        if (table := self.tensors.get(f"{parts.table}.weight")) is not None:
            total += table[torch.arange(len(times), device="cpu") % len(table)]
        return functional.silu(total)


class SweptHessian(Hessian):
    """A Hessian whose sweep runs when first needed, so that a cached result does not wait for it."""

    embedder: Embedder
    pooled: Tensor | None
    points: int

    def __init__(self, embedder: Embedder, pooled: Tensor | None) -> None:
        is_whole = embedder.sees_only_time
        points = POINTS if is_whole else max(POINTS, _POINTS_PER_COLUMN * embedder.width)
        vars(self).update(embedder=embedder, pooled=pooled, points=points, samples=EVERY_INPUT if is_whole else points)

    @functools.cached_property
    def covariance(self) -> Tensor:
        total = torch.zeros(self.embedder.width, self.embedder.width, dtype=torch.float32, device="cpu")
        for seed, times in enumerate(timesteps(self.points).split(_BATCH)):
            check_cancel()
            inputs = self.embedder.inputs(times, self.pooled, seed)
            total.addmm_(inputs.T, inputs)
        return total[None]


def with_sweep(calibration: Calibration, embedder: Embedder | None, pooled: Tensor | None = None) -> Calibration:
    """The calibration with swept statistics for the modulation layers. `pooled` holds pooled outputs of prompts.

    A sweep of the timestep alone is always made anew, so that it follows the LoRAs that the embedder has now. One that
    includes prompts is kept, as they may no longer be at hand.
    """
    if embedder is None:
        return calibration
    parts, records = embedder.modulation, calibration.layers
    swept = {
        name: record
        for name, record in records.items()
        if parts.includes(name) and record.layer.shape[1] == embedder.width
        if embedder.sees_only_time or not record.inputs or record.inputs.samples < POINTS
    }
    if not swept:
        return calibration
    if pooled is None and parts.pooled:
        pooled = next((r.tokens for name, r in records.items() if name.endswith(parts.pooled.first)), None)
    inputs, tokens = SweptHessian(embedder, pooled), embedder.inputs(timesteps(SAMPLE_TOKENS), pooled).bfloat16()
    for name, record in swept.items():
        is_public = record.is_public or embedder.sees_only_time
        swept[name] = replace(record, inputs=inputs, tokens=tokens.clone(), is_public=is_public)
    result = replace(calibration, layers={**records, **swept})
    weakref.finalize(result, id, calibration)  # Keep the original alive: it may lock the file that both map.
    return result
