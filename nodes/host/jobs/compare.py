"""Sample two models from the same seed, and measure where they part.

Each model samples once on its own, for its picture and its time. The second then goes along the first one's path, so
that an error at one step or layer is its own and not inherited. The two never have to be loaded together.
"""

import functools
import statistics
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn

import nodes
from quant_core.calibration.record import spread
from quant_core.comparison import Comparison, Run
from quant_core.errors import QuantError
from quant_core.pipeline.measure import relative_error

from ..describe import listed_layers
from ..progress import announce
from ..runtime.fusion import every_layer_called
from ..runtime.model import component_of, root_of
from .sampling import Sampling, step_of

_KEY = "quant_core_compare"
_STEPS_SAMPLED = 3
_TOKENS = 16
"""Of each layer's input, at each of those steps."""


@dataclass
class Trace:
    """Wraps each of the sampler's calls for a prediction, which covers both prompts and `cfg`."""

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
        # Relative to the noise that the reference takes out, since the latent itself is common to both.
        self.errors.append((level, relative_error(x.cpu() - wanted, x.cpu() - prediction)))
        return wanted.to(x.device, copy=True)

    def run(self, patcher: Any, sampling: Sampling) -> dict[str, Any]:
        traced = patcher.clone()
        traced.add_wrapper_with_key(WrappersMP.PREDICT_NOISE, _KEY, lambda *args, **kwargs: self(*args, **kwargs))
        return sampling.run(traced)

    def seconds_per_step(self) -> float:
        """The median passes over the first call, which loads and warms up. Some samplers call twice in a step."""
        return statistics.median_low(self.seconds) * len(self.seconds) / self.steps


class _Layers:
    """A few of the reference's inputs and outputs for each layer, and the model's outputs for the same inputs."""

    def __init__(self) -> None:
        self._samples: dict[str, dict[int, tuple[Tensor, Tensor]]] = {}
        self.errors: dict[str, float] = {}

    def keep(self, trace: Trace, name: str, layer: nn.Module, args: Any, output: Tensor) -> None:
        if trace.step in spread(trace.steps, _STEPS_SAMPLED) and args and args[0].numel():
            x, output = (
                args[0].flatten(0, -2) if args[0].ndim > 1 else args[0][None],
                output.reshape(-1, output.shape[-1]),
            )
            if trace.step not in self._samples.setdefault(name, {}) and len(x) == len(output):
                tokens = sorted(spread(len(x), _TOKENS))
                self._samples[name][trace.step] = (x[tokens].cpu(), output[tokens].cpu())

    def check(self, trace: Trace, name: str, layer: nn.Module, args: Any, output: Tensor) -> None:
        if args and (samples := self._samples.pop(name, None)):
            x, wanted = (torch.cat(parts) for parts in zip(*samples.values(), strict=True))
            if (x.shape[1], wanted.shape[1]) == (args[0].shape[-1], output.shape[-1]):
                self.errors[name] = relative_error(wanted, layer.forward(x.to(args[0])).float().cpu())


def _watched(patcher: Any, sampling: Sampling, trace: Trace, hook: Any) -> dict[str, Any]:
    with ExitStack() as hooks:
        if "torch_compile_kwargs" not in patcher.model_options:  # A hook would be compiled in, or skipped.
            hooks.enter_context(every_layer_called())
            for name, layer in _layers(patcher).items():
                hooks.enter_context(layer.register_forward_hook(functools.partial(hook, trace, name)))
        return trace.run(patcher, sampling)


def _layers(patcher: Any) -> dict[str, Any]:
    return listed_layers(root_of(patcher.model)[0], component_of(patcher))


def _preview(patcher: Any, samples: Tensor) -> Tensor:
    """The colours of ComfyUI's own preview, for every frame, and in floats."""
    form = patcher.get_model_object("latent_format")
    latent = form.process_in((samples.unbind()[0] if getattr(samples, "is_nested", False) else samples).float())
    if form.latent_rgb_factors is None:
        factors = torch.eye(latent.shape[1])[:, [index % latent.shape[1] for index in range(3)]] / 3
    else:
        factors = torch.tensor(form.latent_rgb_factors)
        latent = latent if form.latent_rgb_factors_reshape is None else form.latent_rgb_factors_reshape(latent)
    colours = latent.cpu().movedim(1, -1) @ factors + torch.tensor(form.latent_rgb_factors_bias or 0.0)
    colours = colours[:, None] if colours.ndim == 3 else colours.flatten(0, -4)
    return ((colours + 1) / 2).clamp_(0, 1)


def _pictures(patcher: Any, latent: Mapping[str, Any], vae: Any) -> Tensor:
    comfy.model_management.throw_exception_if_processing_interrupted()
    if vae is None:
        return _preview(patcher, latent["samples"])
    return nodes.VAEDecode().decode(vae, latent)[0].float().cpu()


def compare(reference: Any, model: Any, sampling: Sampling, vae: Any) -> Comparison:
    if type(reference.model) is not type(model.model) or _layers(reference).keys() != _layers(model).keys():
        raise QuantError("The two models have different layers. Compare a model with a quantized copy of itself.")
    first, second, layers = Trace(), Trace(), _Layers()
    announce("1 of 3: sampling the reference")
    latents = [_watched(reference, sampling, first, layers.keep)]
    announce("2 of 3: sampling the model")
    latents.append(second.run(model, sampling))
    announce("3 of 3: the model on the reference's path")
    led = Trace(first.predictions)
    _watched(model, sampling, led, layers.check)
    runs = []
    for name, patcher, trace, latent in zip(
        ("reference", "model"), (reference, model), (first, second), latents, strict=True
    ):
        if not all(prediction.isfinite().all() for _, prediction in trace.predictions):
            raise QuantError(f"The {name} gives NaN or infinite values. Try it in KSampler, or choose another method.")
        runs.append(Run(patcher.model_size(), trace.seconds_per_step(), _pictures(patcher, latent, vae)))
    notes = [] if vae is not None else ["No VAE: the pictures, and so the PSNR, are of a rough preview of the latent."]
    if not layers.errors:
        notes.append("Layers were not compared, as a model is compiled.")
    return Comparison(runs[0], runs[1], led.errors, layers.errors, notes)
