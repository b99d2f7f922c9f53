"""Runs ComfyUI's own sampler."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import comfy.model_sampling
import comfy.samplers
from comfy_extras.nodes_custom_sampler import SamplerCustom
from torch import Tensor

import nodes
from quant_core.errors import QuantError


@dataclass(frozen=True)
class Sampling:
    """The inputs of KSampler, except the model."""

    positive: Any
    negative: Any
    latent_image: Mapping[str, Any]
    seed: int = 0
    steps: int = 20
    cfg: float = 1.0
    sampler_name: str = "euler"
    scheduler: str = "simple"
    denoise: float = 1.0
    sigmas: Tensor | None = None
    """If given, these replace `steps`, `scheduler` and `denoise`."""

    def __post_init__(self) -> None:
        if not self.positive:
            raise QuantError("There is no prompt: positive is empty. Connect a text encode node to it.")
        if self.sigmas is not None and len(self.sigmas) < 2:
            raise QuantError("With these sigmas the model never runs. Give a schedule of 1 step or more.")
        if self.sigmas is None and (self.steps < 1 or not self.denoise > 0):
            raise QuantError("With these settings the model never runs. Give 1 step or more, and a denoise above 0.")
        stock = comfy.samplers.KSampler
        for name, known in (("sampler_name", stock.SAMPLERS), ("scheduler", stock.SCHEDULERS)):
            if getattr(self, name) not in known:
                raise QuantError(f"Unknown {name} {getattr(self, name)!r}. Choose one of: {', '.join(known)}.")

    @property
    def step_count(self) -> int:
        return self.steps if self.sigmas is None else len(self.sigmas) - 1

    def run(self, model: Any) -> dict[str, Any]:
        """The latent, exactly as KSampler or SamplerCustom gives it, with its progress bar and its Cancel."""
        if self.sigmas is not None:
            sampler = comfy.samplers.sampler_object(self.sampler_name)
            prompts = (self.positive, self.negative)
            latents = SamplerCustom.execute(
                model, True, self.seed, self.cfg, *prompts, sampler, self.sigmas, self.latent_image
            )
            return latents[1] if self.sigmas[-1] > 0 else latents[0]  # The second latent is the denoised one.
        settings = (self.seed, self.steps, self.cfg, self.sampler_name, self.scheduler)
        return nodes.common_ksampler(model, *settings, self.positive, self.negative, self.latent_image, self.denoise)[0]


def step_of(options: Mapping[str, Any]) -> tuple[int, int]:
    """The step that a call of the model belongs to, and the number of steps, from its `transformer_options`."""
    levels = options["sample_sigmas"][:-1].cpu()
    return int((levels - options["sigmas"].flatten()[0].item()).abs().argmin()), len(levels)


def noise_level(patcher: Any, sigmas: Tensor) -> float:
    """Return the ratio of noise to signal in the model's input. A flow model's signal fades as its sigma rises to 1."""
    sigma = sigmas.flatten()[0].item()
    if not isinstance(patcher.get_model_object("model_sampling"), comfy.model_sampling.CONST):
        return sigma
    return sigma / (1 - sigma) if sigma < 1 else math.inf
