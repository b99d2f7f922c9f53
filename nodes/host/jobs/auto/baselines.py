"""A baseline is the source model's output on held-out prompts. Other models' errors are measured against it."""

import contextlib
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import comfy.model_management
import comfy.samplers
import torch
from torch import Tensor

from quant_core.pipeline.measure import relative_error
from quant_core.pipeline.run_details import MeasuredModel

from ...text_encoders import with_patcher
from ..compare import Trace
from ..sampling import Sampling

STEPS_OF_EACH_PROMPT = ((0, 3 / 9, 6 / 9), (0, 2 / 9, 5 / 9), (0, 4 / 9, 8 / 9))
"""For each prompt, the positions in the schedule that are sampled. Together they take about one run's time."""


class Baseline(Protocol):
    """The source's outputs on held-out prompts. `measure` gives another model's error against them."""

    def measure(self, patcher: Any) -> MeasuredModel: ...

    def another_seed(self, reference: Any) -> float | None:
        """Return how much the source's own output changes with another seed, or None if it takes no seed."""


@contextlib.contextmanager
def _unloading_afterwards(patcher: Any) -> Iterator[None]:
    """Unload the model from the GPU afterwards, so that the next model has all of the VRAM."""
    yield
    comfy.model_management.unload_model_and_clones(patcher, all_devices=True)


@dataclass
class _TraceWithLatents(Trace):
    """A trace that also records the latent from which each prediction was made."""

    latents: list[Tensor] = field(default_factory=list)

    def __call__(self, executor: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.latents.append(x.to("cpu", copy=True))
        return super().__call__(executor, x, *args, **kwargs)


def _root_mean_square(errors: Sequence[float]) -> float:
    return math.sqrt(statistics.fmean(error**2 for error in errors))


class SamplingBaseline:
    """The baseline of a diffusion model.

    A measured model gets the source's latent at every step, so errors do not accumulate from step to step.
    """

    def __init__(self, reference: Any, runs: Sequence[Sampling]) -> None:
        self._paths = []
        with _unloading_afterwards(reference):
            for run, places in zip(runs, STEPS_OF_EACH_PROMPT, strict=False):
                schedule = reference.get_model_object("model_sampling")
                sigmas = (
                    comfy.samplers.calculate_sigmas(schedule, run.scheduler, run.steps)
                    if run.sigmas is None
                    else run.sigmas
                )
                steps = sorted({int(place * run.step_count) for place in places})
                short, reference_trace = replace(run, sigmas=sigmas[[*steps, -1]]), _TraceWithLatents()
                reference_trace.run(reference, short)
                self._paths.append((short, reference_trace))

    def measure(self, patcher: Any) -> MeasuredModel:
        traces = [Trace(reference_trace.predictions) for _, reference_trace in self._paths]
        with _unloading_afterwards(patcher):
            for trace, (run, _) in zip(traces, self._paths, strict=True):
                trace.run(patcher, run)
        errors = [error for trace in traces for _, error in trace.errors]
        seconds = [each for trace in traces for each in trace.seconds]
        return MeasuredModel(_root_mean_square(errors), patcher.model_size(), statistics.median_low(seconds))

    def another_seed(self, reference: Any) -> float:
        (run, reference_trace), other = self._paths[0], Trace()
        with _unloading_afterwards(reference):
            other.run(reference, replace(run, seed=run.seed + len(self._paths)))
        steps = zip(reference_trace.latents, reference_trace.predictions, other.predictions, strict=True)
        return _root_mean_square([relative_error(x - wanted, x - got) for x, (_, wanted), (_, got) in steps])


class EncodingBaseline:
    """The baseline of a text encoder: its outputs for some texts."""

    def __init__(self, clip: Any, reference: Any, texts: Sequence[str]) -> None:
        self._clip, self._texts = clip, texts
        self._wanted = self._outputs(reference)

    def _outputs(self, patcher: Any) -> list[Tensor]:
        """Return the token outputs of all texts as one vector, and the pooled outputs, if any, as another."""
        clip = with_patcher(self._clip, patcher)
        with _unloading_afterwards(patcher):
            encoded = [
                clip.encode_from_tokens_scheduled(clip.tokenize(text), show_pbar=False)[0] for text in self._texts
            ]
        kinds = zip(*([tokens, extras.get("pooled_output")] for tokens, extras in encoded), strict=True)
        return [torch.cat([part.float().flatten().cpu() for part in parts]) for parts in kinds if parts[0] is not None]

    def measure(self, patcher: Any) -> MeasuredModel:
        # Take the worse of the two errors. The pooled output is too short to show in a combined error.
        return MeasuredModel(max(map(relative_error, self._wanted, self._outputs(patcher))), patcher.model_size())

    def another_seed(self, reference: Any) -> None:
        return None
