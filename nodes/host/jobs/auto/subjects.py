"""How Auto Quantize runs a diffusion model or a text encoder: to calibrate it, and to measure its error."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

import nodes
from quant_core.calibration import Calibration, Recorder
from quant_core.calibration.record import spread
from quant_core.errors import QuantError, first_line
from quant_core.pipeline.measure import relative_error
from quant_core.support.devices import is_out_of_memory

from ...text_encoders import with_patcher
from ..calibrate import record_encoding, record_sampling
from ..compare import Trace
from ..identity import Outline
from ..sampling import Sampling
from . import families

EFFORTS = {"quick": (3, 600), "normal": (12, 2400), "thorough": (32, 4 * 3600)}
"""The prompts to sample, and the seconds past which there are fewer."""
_PICTURE_TOKENS = 4800
"""A latent with more tokens, or a longer schedule, gets fewer prompts."""
_JOINED = (1, 3, 5)
"""Prompts are joined, so that the text layers see long ones too, and more words for the same time."""
_ENCODER_TOKENS = 256


@functools.cache
def shipped(name: str) -> list[str]:
    return (Path(__file__).parents[3] / "prompts" / f"{name}.txt").read_text("utf-8").splitlines()


@dataclass(frozen=True)
class Workload:
    runs: int
    calls: int
    """Of the model, in each run."""
    tokens: int
    """In each call."""
    seconds: float = math.inf
    """If the runs would take longer, there are fewer."""


class Subject(Protocol):
    @property
    def patcher(self) -> Any: ...

    @property
    def can_run(self) -> bool:
        """Whether there is something to run it on."""

    def identity(self) -> Any:
        """Of what it is run on."""

    def warnings(self) -> list[str]: ...

    def working(self) -> tuple[int, int]:
        """In use afterwards: the bytes that ComfyUI keeps free for it, and the tokens of a call."""

    def workload(self) -> Workload: ...

    def smaller(self) -> "Subject | None":
        """The same with less work in each call, if the user has not set that."""

    def record(
        self, patcher: Any, recorder: Recorder, measure: bool, runs: int, say: Callable[[str], None]
    ) -> tuple[Calibration, str]:
        """The calibration, and what it was made on."""

    def error(self, reference: Any, result: Any) -> tuple[float, str]:
        """The relative error of the result's output, and what it was measured on."""


def _encoder_outline(clip: Any) -> Any:
    """An encoder only shades the calibration of a model, so another rounding of it is no reason to repeat that."""
    largest = max((weight.numel() for weight in clip.patcher.model.parameters()), default=0)
    return [type(clip.patcher.model).__name__, largest, clip.layer_idx, clip.patcher.patches]


@dataclass(frozen=True)
class DiffusionSubject:
    patcher: Any
    clip: Any = None
    positive: Any = None
    negative: Any = None
    latent_image: Mapping[str, Any] | None = None
    sigmas: Tensor | None = None
    effort: str = "normal"
    steps: int = 0
    cfg: float = 0.0
    canvas: families.Canvas | None = None
    """In place of the family's."""

    def __post_init__(self) -> None:
        if self.effort not in EFFORTS:
            raise QuantError(f"Unknown effort {self.effort!r}. Choose one of: {', '.join(EFFORTS)}.")
        if self.steps < 0 or not 0 <= self.cfg < math.inf:
            raise QuantError("steps and cfg cannot be below 0. With 0, each is what suits the model's family.")
        if self.can_run:
            self._sampling([None] if self.positive is None else self.positive, None, 0)  # It checks the settings.

    @property
    def can_run(self) -> bool:
        return self.clip is not None or self.positive is not None

    @property
    def _habit(self) -> families.Habit:
        return families.habit_of(self.patcher)

    def _given_latent(self) -> Mapping[str, Any] | None:
        """The picture of an image-to-video model has the shape that its latent must have."""
        picture, mask = (self._extras.get(name) for name in ("concat_latent_image", "concat_mask"))
        if self.latent_image is not None:
            rest = {key: value for key, value in self.latent_image.items() if not key.startswith("downscale_ratio")}
            return rest | {"samples": families.as_sampled(self.patcher, self.latent_image)}
        if not isinstance(picture, Tensor):
            return None
        shape = list(picture.shape)
        if isinstance(mask, Tensor) and mask.ndim == len(shape) == 5 and shape[2] == 1:
            shape[2] = mask.shape[2]
        return {"samples": torch.zeros(shape)}

    @property
    def _extras(self) -> Mapping[str, Any]:
        return self.positive[0][1] if self.positive else {}

    def _latent(self) -> Mapping[str, Any]:
        canvas = self.canvas or self._habit.calibrating
        return self._given_latent() or {"samples": families.empty_latent(self.patcher, canvas)}

    def _sampling(self, positive: Any, negative: Any, seed: int) -> Sampling:
        steps, cfg = self.steps or self._habit.steps, self.cfg or self._habit.cfg
        return Sampling(positive, negative, self._latent(), seed, steps, cfg, sigmas=self.sigmas)

    def _encoded(self, text: str) -> Any:
        return nodes.CLIPTextEncode().encode(self.clip, text)[0]

    def _runs(self, positives: Sequence[Any], first_seed: int) -> list[Sampling]:
        negative = self.negative
        if negative is None and self.positive is None:
            negative = self._encoded("")
        negative = negative or nodes.ConditioningZeroOut().zero_out(positives[0])[0]
        return [self._sampling(positive, negative, first_seed + index) for index, positive in enumerate(positives)]

    def identity(self) -> Any:
        prompts = None if self.clip is None else Outline([_encoder_outline(self.clip), shipped("calibration")])
        given = Outline([self.positive, self.negative, self.latent_image])
        return [prompts, given, self.sigmas, self.effort, self.steps, self.cfg]

    def warnings(self) -> list[str]:
        found = []
        if not self.can_run:
            unused = [name for name in ("negative", "sigmas") if getattr(self, name) is not None]
            return [f"{' and '.join(unused)} had no effect without clip or positive."] * bool(unused)
        if self.positive is None and families.takes_a_picture(self.patcher):
            found.append("this model takes a picture, and was calibrated without one. Connect positive with one.")
        if self.sigmas is not None and not any(part.any() for part in families.parts_of(self._latent()["samples"])):
            start, top = self.sigmas[0].item(), float(self.patcher.get_model_object("model_sampling").sigma_max)
            if start < 0.6 * min(top, 3.0):
                found.append(
                    "these sigmas start with little noise, so the empty latent stayed nearly blank. "
                    "Connect a finished latent to latent_image."
                )
        return found

    def working(self) -> tuple[int, int]:
        if given := self._given_latent():
            samples = given["samples"]
        elif families.makes_pictures(self.patcher):
            samples = families.empty_latent(self.patcher, self._habit.working, "meta")
        else:
            return 0, 1
        return families.sampling_bytes(self.patcher, samples, self._extras), families.tokens_of(self.patcher, samples)

    def workload(self) -> Workload:
        (runs, seconds), sampling = EFFORTS[self.effort], self._sampling([None], None, 0)
        tokens = families.tokens_of(self.patcher, sampling.latent_image["samples"])
        runs = min(runs, runs * self._habit.steps * _PICTURE_TOKENS // (sampling.step_count * tokens))
        runs = runs if self.positive is None else runs // 3  # They differ only in their seed.
        calls = sampling.step_count * (1 if sampling.cfg == 1 else 2)
        return Workload(max(1, runs), calls, tokens, seconds)

    def smaller(self) -> "DiffusionSubject | None":
        canvas = (self.canvas or self._habit.calibrating).halved()
        return None if self._given_latent() or canvas.height < 128 else replace(self, canvas=canvas)

    @contextlib.contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, TypeError, KeyError, AttributeError, IndexError) as error:
            if isinstance(error, QuantError) or is_out_of_memory(error):
                raise
            given = "the prompts that clip encoded" if self.positive is None else "positive"
            raise QuantError(
                f"The model did not run on {given} ({first_line(error)}). Check that the text encoder is this "
                "model's, and connect the positive and the latent_image that its sampler gets."
            ) from error

    def record(
        self, patcher: Any, recorder: Recorder, measure: bool, runs: int, say: Callable[[str], None]
    ) -> tuple[Calibration, str]:
        with self._advising():
            if self.positive is None:
                say("encoding the prompts")
                counts, every = [_JOINED[index % len(_JOINED)] for index in range(runs)], shipped("calibration")
                picked = [every[index] for index in sorted(spread(len(every), sum(counts)))]
                texts = [". ".join(picked[index::runs][:count]) for index, count in enumerate(counts)]
                positives, source = list(map(self._encoded, texts)), "the pack's model-written prompts"
            else:
                positives, source = [self.positive] * runs, "your prompt"
            samplings = self._runs(positives, 1)
            made = record_sampling(patcher, samplings, recorder, measure, lambda i: say(f"run {i + 1} of {runs}"))
        shape = " x ".join(map(str, families.parts_of(samplings[0].latent_image["samples"])[0].shape[2:]))
        steps = samplings[0].step_count
        return made, f"{source}, in {runs} run{'s' * (runs > 1)} of {steps} steps on a latent of {shape}"

    def error(self, reference: Any, result: Any) -> tuple[float, str]:
        with self._advising():
            if self.clip is None:
                positive, source = self.positive, "your prompt with a seed"
            else:  # The pictures that came with the user's prompt go with the new words.
                encoded, source = self._encoded(shipped("held_out")[0]), "a prompt"
                positive = [[text, {**self._extras, **own}] for text, own in encoded]
            sampling, first = self._runs([positive], 0)[0], Trace()
            first.run(reference, sampling)
            led = Trace(first.predictions)
            led.run(result, sampling)
        return math.sqrt(statistics.fmean(error**2 for _, error in led.errors)), source


@dataclass(frozen=True)
class EncoderSubject:
    clip: Any
    prompts: Sequence[str] = ()
    """In place of the shipped ones."""
    can_run = True

    @property
    def patcher(self) -> Any:
        return self.clip.patcher

    @property
    def _texts(self) -> Sequence[str]:
        return self.prompts or shipped("calibration")

    def identity(self) -> Any:
        return Outline([self._texts, self.clip.tokenize("a"), self.clip.layer_idx, self.clip.use_clip_schedule])

    def warnings(self) -> list[str]:
        few = f"only {len(self.prompts)} prompts were given. Leave prompts empty to use the pack's, which gain more."
        return [few] * (0 < len(self.prompts) < 16)

    def working(self) -> tuple[int, int]:
        return 0, _ENCODER_TOKENS

    def workload(self) -> Workload:
        rows = self.clip.tokenize(self._texts[0]).values()
        tokens = max((len(row[0]) for row in rows if isinstance(row, list) and row), default=_ENCODER_TOKENS)
        return Workload(len(self._texts), 1, tokens, math.inf if self.prompts else EFFORTS["normal"][1])

    def smaller(self) -> None:
        return None

    def record(
        self, patcher: Any, recorder: Recorder, measure: bool, runs: int, say: Callable[[str], None]
    ) -> tuple[Calibration, str]:
        say(f"encoding {runs} prompts")
        texts = [self._texts[index] for index in sorted(spread(len(self._texts), runs))]
        made = record_encoding(with_patcher(self.clip, patcher), texts, recorder, measure)
        return made, f"{len(texts)} of " + ("your prompts" if self.prompts else "the pack's model-written prompts")

    def error(self, reference: Any, result: Any) -> tuple[float, str]:
        texts = [text for text in shipped("held_out") if text not in self.prompts] or ["a glass of water"]
        outputs = []
        for clip in (with_patcher(self.clip, patcher) for patcher in (reference, result)):
            encoded = [clip.encode_from_tokens_scheduled(clip.tokenize(text), show_pbar=False) for text in texts]
            found = [[each[0][0], each[0][1].get("pooled_output")] for each in encoded]
            kinds = (parts for parts in zip(*found, strict=True) if parts[0] is not None)
            outputs.append([torch.cat([part.float().flatten().cpu() for part in parts]) for parts in kinds])
        # The pooled output may come from another encoder, and is too short to count in a sum.
        return max(map(relative_error, *outputs)), f"{len(texts)} prompts"
