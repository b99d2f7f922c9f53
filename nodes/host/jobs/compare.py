"""Samples two models from the same seeds, and measures how much they differ.

Each model first samples every seed on its own, which gives its images and its speed. The second model is then run on
the reference's latent at every step, so that errors do not accumulate from earlier steps or layers. The two models
never have to be loaded together.
"""

import functools
import math
import statistics
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import WrappersMP
from PIL import Image
from torch import Tensor, nn

import nodes
from quant_core.calibration.record import spread
from quant_core.comparison import Comparison, Run
from quant_core.errors import QuantError
from quant_core.pipeline.measure import relative_error

from ..describe import listed_layers
from ..progress import announce
from ..runtime.fusion import every_layer_called
from ..runtime.model_facts import component_of, root_of
from .keys import key_of
from .sampling import Sampling, step_of

_KEY = "quant_core_compare"
_STEPS_SAMPLED = 3
_TOKENS = 16
"""How many tokens of each layer's input are recorded at each sampled step."""
_LayerSamples = dict[str, dict[int, tuple[Tensor, Tensor]]]
"""A layer's inputs and outputs, by its name and by the step."""


@dataclass
class Trace:
    """Records and times a sampler's predictions. One prediction covers both prompts and `cfg`."""

    path: "list[tuple[float, Tensor]] | None" = None
    """The reference's predictions. If given, the sampler gets those, and this model's are only compared with them."""
    predictions: list[tuple[float, Tensor]] = field(default_factory=list)
    errors: list[tuple[float, float]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    step: int = 0
    steps: int = 1

    def __call__(
        self, executor: Any, x: Tensor, sigma: Tensor, options: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Tensor:
        self.step, self.steps = step_of({**options["transformer_options"], "sigmas": sigma})
        level, started = sigma.flatten()[0].item(), time.perf_counter()
        prediction = executor(x, sigma, options, *args, **kwargs).to("cpu", copy=True)  # The copy waits for the device.
        self.seconds.append(time.perf_counter() - started)
        if self.path is None:
            self.predictions.append((level, prediction))
            return prediction.to(x.device, copy=True)
        wanted = self.path[min(len(self.errors), len(self.path) - 1)][1]
        # The error is relative to the noise that the reference removes, since both models start from the same latent.
        self.errors.append((level, relative_error(x.cpu() - wanted, x.cpu() - prediction)))
        return wanted.to(x.device, copy=True)

    def run(self, patcher: Any, sampling: Sampling) -> dict[str, Any]:
        traced = patcher.clone()
        traced.add_wrapper_with_key(WrappersMP.PREDICT_NOISE, _KEY, lambda *args, **kwargs: self(*args, **kwargs))
        return sampling.run(traced)

    def seconds_per_step(self) -> float:
        """The median ignores the first call, which loads and warms up. Some samplers call twice in a step."""
        return statistics.median_low(self.seconds) * len(self.seconds) / self.steps


class _LayerProbe:
    """Forward hooks that record some of the reference's layer inputs and outputs, and replay them on the model."""

    def __init__(self, samples: _LayerSamples) -> None:
        self.samples = samples
        self.errors: dict[str, float] = {}

    def keep(self, trace: Trace, name: str, layer: nn.Module, args: Any, output: Tensor) -> None:
        if trace.step in spread(trace.steps, _STEPS_SAMPLED) and args and args[0].numel():
            x = args[0].flatten(0, -2) if args[0].ndim > 1 else args[0][None]
            output = output.reshape(-1, output.shape[-1])
            if trace.step not in self.samples.setdefault(name, {}) and len(x) == len(output):
                tokens = sorted(spread(len(x), _TOKENS))
                self.samples[name][trace.step] = (x[tokens].cpu(), output[tokens].cpu())

    def check(self, trace: Trace, name: str, layer: nn.Module, args: Any, output: Tensor) -> None:
        if args and (samples := self.samples.pop(name, None)):
            x, wanted = (torch.cat(parts) for parts in zip(*samples.values(), strict=True))
            if (x.shape[1], wanted.shape[1]) == (args[0].shape[-1], output.shape[-1]):
                self.errors[name] = relative_error(wanted, layer.forward(x.to(args[0])).float().cpu())


def _run_with_layer_hooks(patcher: Any, sampling: Sampling, trace: Trace, hook: Any) -> dict[str, Any]:
    with ExitStack() as hooks:
        if "torch_compile_kwargs" not in patcher.model_options:  # A hook would be compiled in, or skipped.
            hooks.enter_context(every_layer_called())
            for name, layer in _layers(patcher).items():
                hooks.enter_context(layer.register_forward_hook(functools.partial(hook, trace, name)))
        return trace.run(patcher, sampling)


def _layers(patcher: Any) -> dict[str, Any]:
    return listed_layers(root_of(patcher.model)[0], component_of(patcher))


def _preview(patcher: Any, samples: Tensor) -> Tensor:
    """Return ComfyUI's Latent2RGB preview of every frame, as floats."""
    latent_format = patcher.get_model_object("latent_format")
    latent = latent_format.process_in(
        (samples.unbind()[0] if getattr(samples, "is_nested", False) else samples).float()
    )
    if latent_format.latent_rgb_factors is None:
        factors = torch.eye(latent.shape[1])[:, [index % latent.shape[1] for index in range(3)]] / 3
    else:
        factors = torch.tensor(latent_format.latent_rgb_factors)
        latent = (
            latent
            if latent_format.latent_rgb_factors_reshape is None
            else latent_format.latent_rgb_factors_reshape(latent)
        )
    colours = latent.cpu().movedim(1, -1) @ factors + torch.tensor(latent_format.latent_rgb_factors_bias or 0.0)
    colours = colours[:, None] if colours.ndim == 3 else colours.flatten(0, -4)
    return ((colours + 1) / 2).clamp_(0, 1)


def pictures_of(patcher: Any, latent: Mapping[str, Any], vae: Any) -> Tensor:
    comfy.model_management.throw_exception_if_processing_interrupted()
    if vae is None:
        return _preview(patcher, latent["samples"])
    pictures = nodes.VAEDecode().decode(vae, latent)[0].float().cpu()
    if pictures.isnan().any():
        raise QuantError(
            "The VAE decoded pictures with NaN values, which show as black. Check that the VAE is this model's, and "
            "if it overflows in float16, start ComfyUI with --fp32-vae."
        )
    return pictures


def middle_picture(pictures: Tensor) -> Image.Image:
    """Return the middle image of a batch or a video."""
    return Image.fromarray((pictures[len(pictures) // 2].clamp(0, 1) * 255).round().byte().numpy())


@dataclass(frozen=True)
class _Sample:
    """A model's run from one seed."""

    trace: Trace
    latent: Mapping[str, Any]
    layers: _LayerSamples


def _sample(name: str, patcher: Any, sampling: Sampling, keeps_layers: bool = False) -> _Sample:
    trace, layers = Trace(), _LayerProbe({})
    latent = (
        _run_with_layer_hooks(patcher, sampling, trace, layers.keep) if keeps_layers else trace.run(patcher, sampling)
    )
    if not all(prediction.isfinite().all() for _, prediction in trace.predictions):
        raise QuantError(f"The {name} gives NaN or infinite values. Try it in KSampler, or choose another method.")
    return _Sample(trace, latent, layers.samples)


@dataclass
class _CachedSamples:
    """The samples of a reference under the settings that it was last compared with."""

    key: object
    sampling: Sampling
    """It is held so that no other object can reuse an id that is part of the key."""
    samples: dict[tuple[int, bool], _Sample]
    """The samples, by their seed and by whether layer inputs were recorded."""


_cached_samples: weakref.WeakKeyDictionary[Any, _CachedSamples] = weakref.WeakKeyDictionary()
"""By the reference's patcher. A node that changes a model gives a new patcher, and the old one's entry goes with it."""


def _earlier_samples(reference: Any, sampling: Sampling) -> dict[tuple[int, bool], _Sample]:
    # A prompt with a ControlNet has no digest, but ComfyUI hands over the same object for as long as it is unchanged.
    settings = [key_of(value) or id(value) for name, value in vars(sampling).items() if name != "seed"]
    key = (reference.patches_uuid, settings)
    if reference not in _cached_samples or _cached_samples[reference].key != key:
        _cached_samples[reference] = _CachedSamples(key, sampling, {})
    return _cached_samples[reference].samples


def _sampled_model(patcher: Any, samples: Sequence[_Sample], vae: Any) -> Run:
    seconds = statistics.median_low(sample.trace.seconds_per_step() for sample in samples)
    return Run(patcher.model_size(), seconds, torch.cat([pictures_of(patcher, s.latent, vae) for s in samples]))


def _step_errors(traces: Sequence[Trace]) -> list[tuple[float, float]]:
    """The root mean square over the seeds. An adaptive sampler may take more steps for one seed than for another."""
    steps = zip(*(trace.errors for trace in traces), strict=False)
    return [(step[0][0], math.sqrt(statistics.fmean(error**2 for _, error in step))) for step in steps]


def compare(reference: Any, model: Any, sampling: Sampling, vae: Any, seed_count: int = 1) -> Comparison:
    """Compare the models on `seed_count` consecutive seeds. The layers are compared only on the first seed."""
    if type(reference.model) is not type(model.model) or _layers(reference).keys() != _layers(model).keys():
        raise QuantError("The two models have different layers. Compare a model with a quantized copy of itself.")
    if seed_count < 1:
        raise QuantError(f"seeds is {seed_count}, so nothing would be sampled. Give 1 or more.")
    seeds = [(sampling.seed + index) % 2**64 for index in range(seed_count)]

    def started(stage: str, seed: int) -> Sampling:
        announce(stage if seed_count == 1 else f"{stage}, seed {seeds.index(seed) + 1} of {seed_count}")
        return replace(sampling, seed=seed)

    cached, wanted = _earlier_samples(reference, sampling), [(seed, seed == seeds[0]) for seed in seeds]
    for unwanted in cached.keys() - set(wanted):
        del cached[unwanted]
    reused = len(cached)
    for seed, is_first in (each for each in wanted if each not in cached):
        cached[seed, is_first] = _sample(
            "reference", reference, started("1 of 3: sampling the reference", seed), is_first
        )
    reference_samples = [cached[each] for each in wanted]
    model_samples = [_sample("model", model, started("2 of 3: sampling the model", seed)) for seed in seeds]

    guided, layers = (
        [Trace(sample.trace.predictions) for sample in reference_samples],
        _LayerProbe(dict(reference_samples[0].layers)),
    )
    stage = "3 of 3: measuring the error at each step"
    _run_with_layer_hooks(model, started(stage, seeds[0]), guided[0], layers.check)
    for seed, trace in zip(seeds[1:], guided[1:], strict=True):
        trace.run(model, started(stage, seed))

    notes = (
        []
        if vae is not None
        else ["No VAE is connected, so the images and the PSNR come from a rough preview of the latent."]
    )
    if not layers.errors:
        notes.append("The layers were not compared, because one of the models is compiled.")
    if reused:
        notes.append("The reference is unchanged, so its samples and its time are from an earlier run.")
    runs = _sampled_model(reference, reference_samples, vae), _sampled_model(model, model_samples, vae)
    return Comparison(*runs, _step_errors(guided), layers.errors, notes, seeds)
