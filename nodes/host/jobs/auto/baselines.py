"""The source's outputs on held-out prompts, against which other models' errors are measured."""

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
"""Each prompt is sampled at these places in the schedule. Together they cover it in the time of about one run."""


class Baseline(Protocol):
    def measure(self, patcher: Any) -> MeasuredModel: ...

    def another_seed(self, reference: Any) -> float | None:
        """The error that the source itself makes with other noise, if it takes noise."""


@contextlib.contextmanager
def _alone(patcher: Any) -> Iterator[None]:
    """Take the model off the card afterwards, so that the next has all of it."""
    yield
    comfy.model_management.unload_model_and_clones(patcher, all_devices=True)


@dataclass
class _Path(Trace):
    """It also keeps the latent that each prediction was made from."""

    latents: list[Tensor] = field(default_factory=list)

    def __call__(self, executor: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.latents.append(x.to("cpu", copy=True))
        return super().__call__(executor, x, *args, **kwargs)


def _root_mean_square(errors: Sequence[float]) -> float:
    return math.sqrt(statistics.fmean(error**2 for error in errors))


class SamplingBaseline:
    """Another model is led along the source's path, so that its error at each step is its own and not inherited."""

    def __init__(self, reference: Any, runs: Sequence[Sampling]) -> None:
        self._paths = []
        with _alone(reference):
            for run, places in zip(runs, STEPS_OF_EACH_PROMPT, strict=False):
                schedule = reference.get_model_object("model_sampling")
                sigmas = (
                    comfy.samplers.calculate_sigmas(schedule, run.scheduler, run.steps)
                    if run.sigmas is None
                    else run.sigmas
                )
                steps = sorted({int(place * run.step_count) for place in places})
                short, path = replace(run, sigmas=sigmas[[*steps, -1]]), _Path()
                path.run(reference, short)
                self._paths.append((short, path))

    def measure(self, patcher: Any) -> MeasuredModel:
        traces = [Trace(path.predictions) for _, path in self._paths]
        with _alone(patcher):
            for trace, (run, _) in zip(traces, self._paths, strict=True):
                trace.run(patcher, run)
        errors = [error for trace in traces for _, error in trace.errors]
        seconds = [each for trace in traces for each in trace.seconds]
        return MeasuredModel(_root_mean_square(errors), patcher.model_size(), statistics.median_low(seconds))

    def another_seed(self, reference: Any) -> float:
        (run, path), other = self._paths[0], Trace()
        with _alone(reference):
            other.run(reference, replace(run, seed=run.seed + len(self._paths)))
        steps = zip(path.latents, path.predictions, other.predictions, strict=True)
        return _root_mean_square([relative_error(x - wanted, x - got) for x, (_, wanted), (_, got) in steps])


class EncodingBaseline:
    def __init__(self, clip: Any, reference: Any, texts: Sequence[str]) -> None:
        self._clip, self._texts = clip, texts
        self._wanted = self._outputs(reference)

    def _outputs(self, patcher: Any) -> list[Tensor]:
        """The tokens' outputs for all texts and, if there are any, the pooled ones."""
        clip = with_patcher(self._clip, patcher)
        with _alone(patcher):
            encoded = [
                clip.encode_from_tokens_scheduled(clip.tokenize(text), show_pbar=False)[0] for text in self._texts
            ]
        kinds = zip(*([tokens, extras.get("pooled_output")] for tokens, extras in encoded), strict=True)
        return [torch.cat([part.float().flatten().cpu() for part in parts]) for parts in kinds if parts[0] is not None]

    def measure(self, patcher: Any) -> MeasuredModel:
        # The pooled output may come from another encoder, and is too short to count in a sum.
        return MeasuredModel(max(map(relative_error, self._wanted, self._outputs(patcher))), patcher.model_size())

    def another_seed(self, reference: Any) -> None:
        return None
