"""The result of comparing two models on the same seeds: its figures, its images and its text."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .errors import format_size

DIFFERENCE_GAIN = 8
_WORST_LAYERS = 10
_FLOAT_NOISE = 5e-5
"""Errors below this are float rounding, since a layer sums in another order for another number of tokens."""


@dataclass(frozen=True)
class Run:
    """The size, the speed and the images of one of the compared models."""

    size: int
    seconds_per_step: float
    pictures: Tensor
    """[count, height, width, channels], from 0 to 1. Each seed has an equal share of them, in order."""


def _psnr(reference: Tensor, pictures: Tensor) -> float:
    # One picture at a time, since float64 copies of a whole video would take many GB.
    errors = [(a.double() - b).square().mean().item() for a, b in zip(reference, pictures, strict=True)]
    error = statistics.fmean(errors)
    return -10 * math.log10(error) if error else math.inf


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


@dataclass(frozen=True)
class Comparison:
    """How a model differs from a reference."""

    reference: Run
    model: Run
    step_errors: Sequence[tuple[float, float]]
    """For each step, its sigma and the relative error of the model's prediction, given the reference's latent."""
    layer_errors: Mapping[str, float]
    """The relative error of each layer's output, from the reference's input to that layer."""
    notes: Sequence[str] = ()
    seeds: Sequence[int] = (0,)

    @property
    def psnr(self) -> float:
        return _psnr(self.reference.pictures, self.model.pictures)

    def by_seed(self) -> list[tuple[int, Tensor, Tensor]]:
        """Each seed, with the reference's pictures and the model's."""
        before, after = (run.pictures.chunk(len(self.seeds)) for run in (self.reference, self.model))
        return list(zip(self.seeds, before, after, strict=True))

    def data(self) -> dict[str, Any]:
        """The figures for `json.dumps`. Sizes are in bytes, errors are shares, and an infinite PSNR is None."""
        runs = {"reference": self.reference, "model": self.model}
        return {
            **{name: {"size": run.size, "seconds_per_step": run.seconds_per_step} for name, run in runs.items()},
            "psnr": _finite(self.psnr),
            "seeds": [{"seed": seed, "psnr": _finite(_psnr(*pictures))} for seed, *pictures in self.by_seed()],
            "steps": [{"sigma": sigma, "error": _finite(error)} for sigma, error in self.step_errors],
            "layers": {name: _finite(error) for name, error in self.layer_errors.items()},
        }

    def sheet(self) -> Tensor:
        difference = (self.reference.pictures - self.model.pictures).abs_().mul_(DIFFERENCE_GAIN).clamp_(max=1)
        difference[..., 3:] = 1  # Opaque, if there is an alpha channel.
        return torch.cat((self.reference.pictures, self.model.pictures, difference), dim=2)

    def __str__(self) -> str:
        before, after = self.reference, self.model
        seeds = [f"  seed {seed}: {_psnr(*pictures):.1f} dB" for seed, *pictures in self.by_seed()]
        lines = [
            f"Size: {format_size(before.size)} for the reference, {format_size(after.size)} for the model "
            f"({after.size / before.size:.0%})",
            f"Time per step: {before.seconds_per_step:.3g} s for the reference, "
            f"{after.seconds_per_step:.3g} s for the model",
            f"PSNR: {self.psnr:.1f} dB" if self.psnr != math.inf else "PSNR: infinite, as the pictures are the same",
            *(seeds if len(seeds) > 1 and self.psnr != math.inf else ()),
            f"Image output: the reference, the model, and their difference magnified {DIFFERENCE_GAIN} times",
            *self.notes,
            "",
            "Prediction error at each step, when both models start from the same latent:",
            *(f"  sigma {sigma:<8.4g} {error:.2%}" for sigma, error in self.step_errors),
            "",
        ]
        differing = [(name, error) for name, error in self.layer_errors.items() if error > _FLOAT_NOISE]
        worst = sorted(differing, key=lambda item: -item[1])[:_WORST_LAYERS]
        width = max((len(name) for name, _ in worst), default=0)
        if self.layer_errors:
            lines.append(
                "Worst layers, by the error of their output for the same input:" if worst else "No layer differs."
            )
        return "\n".join(lines + [f"  {name:<{width}}  {error:.2%}" for name, error in worst])
