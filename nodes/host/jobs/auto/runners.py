"""A runner runs a diffusion model or a text encoder for Auto Quantize, to calibrate it and measure its error."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

import nodes
from quant_core.calibration import Calibration, Recorder
from quant_core.calibration.record import spread
from quant_core.errors import QuantError, first_line
from quant_core.families import PICTURES, Resolution, TypicalUsage
from quant_core.pipeline.run_details import RecalibrationReason
from quant_core.support.devices import is_out_of_memory

from ...progress import Progress
from ...runtime.model_facts import family_of
from ...runtime.origin import origin_of
from ...text_encoders import pooled_outputs, with_patcher
from ..calibrate import record_encoding, record_sampling, shipped
from ..keys import is_merge, key_of
from ..sampling import Sampling
from . import baselines, latents, signature
from .baselines import Baseline
from .signature import Signature

EFFORTS = {"quick": (3, 600), "normal": (12, 2400), "thorough": (32, 4 * 3600)}
"""For each effort, the number of prompts to sample and a time limit in seconds, past which fewer are sampled."""
_PICTURE_TOKENS = 4800
"""A latent with more tokens, or a longer schedule, gets fewer prompts."""
_PROMPTS_JOINED = (1, 3, 5)
"""How many prompts are joined into one, in turn. The text layers then see long prompts too, and more words."""
_POOLED_PER_RUN = 20
"""The prompts whose pooled output is swept, for each run that the effort allows. At the normal effort that is all."""
_ENCODER_TOKENS = 256
_TYPICAL_ENCODER_BYTES = 6 << 30
_FIXED_PROMPT = (
    "A woman in a red coat holds a small brown dog beside a green door, on a wet street, late in the evening"
)
_EXPERT = re.compile(r"(?i)(?<![a-z])(?:high|low)(?![a-z]|[ _-]?(?:v?ram|res|quality))|(?:high|low)(?=[ _-]?noise)")
_HELD_OUT_SEED = 1000
_SIGNATURE_RESOLUTION = Resolution(256, 256, 5)
_IMAGE_CONDITIONING = re.compile("concat_|reference_latents$|vace_|clip_vision_output|control$")


@dataclass(frozen=True)
class Workload:
    """How much a calibration runs the model."""

    runs: int
    calls: int
    """The calls of the model in each run."""
    tokens: int
    """The tokens in each call."""
    seconds: float = math.inf
    """The time limit. If the runs would take longer, fewer are made."""
    effort: int = 0
    """The most runs that the chosen effort allows."""


class ModelRunner(Protocol):
    """What Auto Quantize needs to run a model, whether it is a diffusion model or a text encoder."""

    @property
    def patcher(self) -> Any: ...

    @property
    def can_run(self) -> bool:
        """Whether there are prompts to run the model on."""

    def key(self) -> str | None:
        """Return a cache key for the kind of data that the calibration must be made on."""

    def signature(self) -> Signature:
        """Return the measurements that reveal whether the other inputs changed enough to need a new calibration."""

    def conditions(self) -> Any:
        """Return the settings, besides the patches, that change what the model computes."""

    def warnings(self) -> list[str]: ...

    def working(self) -> tuple[int, int]:
        """For later use of the model: return the bytes that ComfyUI keeps free to run it, and a call's tokens."""

    def encoder_bytes(self) -> int:
        """The size of the text encoder that shares RAM with it."""

    def workload(self) -> Workload: ...

    def smaller(self) -> "ModelRunner | None":
        """Return a runner with less work in each call, or None if the user set the size or it cannot shrink."""

    def pooled_outputs(self) -> Tensor | None:
        """Return the pooled outputs of many prompts, if the modulation layers see them and there is an encoder."""

    def record(self, patcher: Any, recorder: Recorder, runs: int, show: Progress) -> tuple[Calibration, str]:
        """Return a new calibration, and a description of the prompts that it was made on."""

    def baseline(self, reference: Any) -> tuple[Baseline, str]:
        """Return the reference's outputs on prompts that the calibration did not see, and a description of them."""


def _without_clip_skip(clip: Any) -> Any:
    clip = clip.clone()
    clip.clip_layer(None)
    return clip


def _encoded(clip: Any, text: str) -> Any:
    return nodes.CLIPTextEncode().encode(clip, text)[0]


@dataclass(frozen=True)
class DiffusionRunner:
    """Runs a diffusion model through ComfyUI's sampler. The fields are the inputs of Auto Quantize."""

    patcher: Any
    clip: Any = None
    positive: Any = None
    negative: Any = None
    latent_image: Mapping[str, Any] | None = None
    sigmas: Tensor | None = None
    effort: str = "normal"
    steps: int = 0
    cfg: float = 0.0
    resolution: Resolution | None = None
    """If given, it replaces the family's calibration resolution."""

    def __post_init__(self) -> None:
        if self.effort not in EFFORTS:
            raise QuantError(f"Unknown effort {self.effort!r}. Choose one of: {', '.join(EFFORTS)}.")
        if self.steps < 0 or not 0 <= self.cfg < math.inf:
            raise QuantError(
                "steps and cfg cannot be below 0. Set them to 0 to use the usual values for this kind of model."
            )
        if self.can_run:
            # Building a Sampling checks the settings.
            self._sampling([None] if self.positive is None else self.positive, None, 0)

    @property
    def can_run(self) -> bool:
        return self.clip is not None or self.positive is not None

    @property
    def _usage(self) -> TypicalUsage:
        return family_of(self.patcher).usage or PICTURES

    def _given_latent(self) -> Mapping[str, Any] | None:
        """Return the user's latent, or an empty one in the shape of an image-to-video prompt's image, or None."""
        picture, mask = (self._extras.get(name) for name in ("concat_latent_image", "concat_mask"))
        if self.latent_image is not None:
            rest = {key: value for key, value in self.latent_image.items() if not key.startswith("downscale_ratio")}
            return rest | {"samples": latents.as_sampled(self.patcher, self.latent_image)}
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
        resolution = self.resolution or self._usage.calibrating
        return self._given_latent() or {"samples": latents.empty_latent(self.patcher, resolution)}

    def _sampling(self, positive: Any, negative: Any, seed: int) -> Sampling:
        # Any LoRA may be a few-step one, which needs a cfg of 1. Other LoRAs lose nothing by that cfg.
        has_lora = any(not is_merge(patch[1]) for patches in self.patcher.patches.values() for patch in patches)
        cfg = self.cfg or (1.0 if has_lora else family_of(self.patcher).cfg)
        return Sampling(
            positive, negative, self._latent(), seed, self.steps or self._usage.steps, cfg, sigmas=self._sigmas
        )

    @functools.cached_property
    def _sigmas(self) -> Tensor | None:
        """The user's sigmas or, for one of Wan 2.2's two experts, the part of the schedule that it covers.

        The two experts have the same shapes, so only the file's name tells high noise from low noise.
        """
        boundary = family_of(self.patcher).expert_boundary
        if self.sigmas is not None or not boundary:
            return self.sigmas
        names = " ".join(path.name for path in origin_of(self.patcher).paths)
        experts, steps = {word.lower() for word in _EXPERT.findall(names)}, self.steps or self._usage.steps
        if experts == {"high"}:
            return torch.linspace(1, boundary, steps + 1)
        return boundary * torch.linspace(1, 0, steps + 1).sqrt() if experts == {"low"} else None

    def _with_users_pictures(self, encoded: Any) -> Any:
        return [[text, {**self._extras, **own}] for text, own in encoded]

    def _runs(self, positives: Sequence[Any], first_seed: int) -> list[Sampling]:
        negative = self.negative
        if negative is None and self.clip is not None:
            negative = self._with_users_pictures(_encoded(self.clip, ""))
        negative = negative or nodes.ConditioningZeroOut().zero_out(positives[0])[0]
        return [self._sampling(positive, negative, first_seed + index) for index, positive in enumerate(positives)]

    def held_out(self, count: int) -> list[Sampling]:
        """Return runs on prompts that the calibration does not see. They keep any images from `positive`."""
        texts = shipped("held_out")[:count]
        return self._runs([self._with_users_pictures(_encoded(self.clip, text)) for text in texts], _HELD_OUT_SEED)

    def key(self) -> str | None:
        """Pictures and ControlNets in `positive` reach layers that a text alone does not."""
        return key_of(sorted(filter(_IMAGE_CONDITIONING.match, self._extras)))

    def signature(self) -> Signature:
        with self._advising():
            fixed = self.positive if self.clip is None else _encoded(_without_clip_skip(self.clip), _FIXED_PROMPT)
            # The short run leaves out the user's pictures, so that their size and shape make no difference.
            extras = {name: value for name, value in fixed[0][1].items() if not _IMAGE_CONDITIONING.match(name)}
            latent = None if latents.makes_pictures(self.patcher) else self.latent_image
            positive = [[fixed[0][0], extras]]
            sigmas = signature.across_the_schedule(self.patcher)
            short = DiffusionRunner(
                self.patcher, None, positive, None, latent, sigmas, resolution=_SIGNATURE_RESOLUTION
            )
            short = replace(short, cfg=family_of(self.patcher).cfg)
            return {
                RecalibrationReason.ENCODER.name: signature.of_conditioning(fixed),
                RecalibrationReason.SIGMAS.name: signature.of_sigmas(self.patcher, self._sigmas),
                RecalibrationReason.PATCHES.name: signature.of_patches(self.patcher, short._runs([positive], 0)[0]),
                RecalibrationReason.LATENT.name: [[float(self._stays_blank)]],
            }

    def conditions(self) -> Any:
        return self.patcher.get_model_object("model_sampling")

    def warnings(self) -> list[str]:
        warnings = []
        if not self.can_run:
            unused = [name for name in ("negative", "sigmas") if getattr(self, name) is not None]
            return (
                [f"{' and '.join(unused)} had no effect, because neither clip nor positive is connected."]
                if unused
                else []
            )
        if self.positive is None and latents.takes_a_picture(self.patcher):
            warnings.append(
                "this model takes an input image but was calibrated without one, so the quality may be lower. Connect "
                "a positive conditioning that includes an image."
            )
        if self._stays_blank:
            warnings.append(
                "these sigmas start with little noise, so the model was calibrated on a nearly blank latent, and the "
                "quality may be lower. Connect the latent of a finished image to latent_image."
            )
        return warnings

    @property
    def _stays_blank(self) -> bool:
        """Whether the sigmas add too little noise to an empty latent for an image to form."""
        top = float(self.patcher.get_model_object("model_sampling").sigma_max)
        if self.sigmas is None or self.sigmas[0] >= 0.6 * min(top, 3.0):
            return False
        return not any(part.any() for part in latents.parts_of(self._latent()["samples"]))

    def working(self) -> tuple[int, int]:
        if given := self._given_latent():
            samples = given["samples"]
        elif latents.makes_pictures(self.patcher):
            samples = latents.empty_latent(self.patcher, self._usage.sampling, "meta")
        else:
            return 0, 1
        tokens = latents.tokens_of(self.patcher, samples, self._extras)
        return latents.sampling_bytes(self.patcher, samples, self._extras), tokens

    def encoder_bytes(self) -> int:
        return _TYPICAL_ENCODER_BYTES if self.clip is None else self.clip.patcher.model_size()

    def workload(self) -> Workload:
        (runs, seconds), sampling = EFFORTS[self.effort], self._sampling([None], None, 0)
        tokens = latents.tokens_of(self.patcher, sampling.latent_image["samples"], self._extras)
        runs = min(runs, runs * self._usage.steps * _PICTURE_TOKENS // (sampling.step_count * tokens))
        runs = runs if self.positive is None else runs // 3  # Runs on the user's own prompt differ only in their seed.
        calls = sampling.step_count * (1 if sampling.cfg == 1 else 2)
        return Workload(max(1, runs), calls, tokens, seconds, EFFORTS[self.effort][0])

    def smaller(self) -> "DiffusionRunner | None":
        resolution = (self.resolution or self._usage.calibrating).at_half_the_area()
        return None if self._given_latent() or resolution.height < 128 else replace(self, resolution=resolution)

    @contextlib.contextmanager
    def _advising(self) -> Iterator[None]:
        """Turn an error from running the model into advice about the node's inputs."""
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

    def pooled_outputs(self) -> Tensor | None:
        modulation, all_prompts = family_of(self.patcher).modulation, shipped("calibration")
        if self.clip is None or modulation is None or modulation.pooled is None:
            return None
        picked = sorted(spread(len(all_prompts), _POOLED_PER_RUN * EFFORTS[self.effort][0]))
        return pooled_outputs(self.clip, [all_prompts[index] for index in picked])

    def record(self, patcher: Any, recorder: Recorder, runs: int, show: Progress) -> tuple[Calibration, str]:
        with self._advising():
            if self.positive is None:
                show("encoding the prompts", 0)
                counts, all_prompts = (
                    [_PROMPTS_JOINED[index % len(_PROMPTS_JOINED)] for index in range(runs)],
                    shipped("calibration"),
                )
                picked = [all_prompts[index] for index in sorted(spread(len(all_prompts), sum(counts)))]
                texts = [". ".join(picked[index::runs][:count]) for index, count in enumerate(counts)]
                details = shipped("details")
                texts[::3] = [f"{details[index % len(details)]}. {text}" for index, text in enumerate(texts[::3])]
                positives, source = [_encoded(self.clip, text) for text in texts], "the built-in model-written prompts"
            else:
                positives, source = [self.positive] * runs, "your prompt"
            samplings = self._runs(positives, 1)
            is_blank = not any(part.any() for part in latents.parts_of(samplings[0].latent_image["samples"]))
            is_public = self.positive is None and self.negative is None and is_blank
            calibration = record_sampling(patcher, samplings, recorder, True, show, is_public)
        shape = " x ".join(map(str, latents.parts_of(samplings[0].latent_image["samples"])[0].shape[2:]))
        steps = samplings[0].step_count
        return (
            calibration,
            f"{source}, in {runs} {'runs' if runs > 1 else 'run'} of {steps} steps on a latent of {shape}",
        )

    def baseline(self, reference: Any) -> tuple[Baseline, str]:
        count = len(baselines.STEPS_OF_EACH_PROMPT)
        with self._advising():
            if self.clip is None:
                runs, data = self._runs([self.positive] * count, _HELD_OUT_SEED), f"your own prompt with {count} seeds"
            else:
                runs, data = self.held_out(count), f"{count} prompts"
            return baselines.SamplingBaseline(reference, runs), data


@dataclass(frozen=True)
class EncoderRunner:
    """Runs a text encoder on prompts."""

    clip: Any
    prompts: Sequence[str] = ()
    """The user's prompts. If there are none, the built-in ones are used."""
    can_run = True

    @property
    def patcher(self) -> Any:
        return self.clip.patcher

    @property
    def _texts(self) -> Sequence[str]:
        return self.prompts or shipped("calibration")

    def key(self) -> str | None:
        return key_of(self.prompts, self.clip.tokenize("a"))

    def signature(self) -> Signature:
        return {}

    def conditions(self) -> Any:
        return [self.clip.layer_idx, self.clip.use_clip_schedule, self.patcher.forced_hooks]

    def warnings(self) -> list[str]:
        few = (
            f"only {len(self.prompts)} prompts were given, which is too few for a good calibration. Leave prompts "
            "empty to use the built-in ones."
        )
        return [few] if 0 < len(self.prompts) < 16 else []

    def working(self) -> tuple[int, int]:
        return 0, _ENCODER_TOKENS

    def encoder_bytes(self) -> int:
        return 0

    def workload(self) -> Workload:
        rows = self.clip.tokenize(self._texts[0]).values()
        tokens = max((len(row[0]) for row in rows if isinstance(row, list) and row), default=_ENCODER_TOKENS)
        return Workload(len(self._texts), 1, tokens, math.inf if self.prompts else EFFORTS["normal"][1])

    def smaller(self) -> None:
        return None

    def pooled_outputs(self) -> None:
        return None

    def record(self, patcher: Any, recorder: Recorder, runs: int, show: Progress) -> tuple[Calibration, str]:
        texts = [self._texts[index] for index in sorted(spread(len(self._texts), runs))]
        calibration = record_encoding(_without_clip_skip(with_patcher(self.clip, patcher)), texts, recorder, True, show)
        return calibration, f"{len(texts)} of " + (
            "your prompts" if self.prompts else "the built-in model-written prompts"
        )

    def baseline(self, reference: Any) -> tuple[Baseline, str]:
        texts = [text for text in shipped("held_out") if text not in self.prompts] or ["a glass of water"]
        return baselines.EncodingBaseline(self.clip, reference, texts), f"{len(texts)} prompts"
