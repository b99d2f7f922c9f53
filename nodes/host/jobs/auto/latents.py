"""Builds the latents that Auto Quantize samples, and estimates the tokens and the memory that one needs."""

import math
import re
from collections.abc import Mapping
from typing import Any

import comfy.sample
import torch
from comfy.nested_tensor import NestedTensor
from torch import Tensor

from quant_core.errors import QuantError
from quant_core.families import Resolution

from ...runtime.model_facts import config_classes, family_of, root_of

_WITH_PICTURE = re.compile(r"I2V|Inpaint|img2vid")
_TOKEN_SIDE = 16
"""The side of one token in pixels, for most models."""


def makes_pictures(model: Any) -> bool:
    return hasattr(model.model, "latent_format") and family_of(model).usage is not None


def empty_latent(model: Any, size: Resolution, device: str = "cpu") -> Any:
    if not makes_pictures(model):
        raise QuantError(
            "This model does not make images or video, so the built-in prompts and sizes do not suit it. Connect the "
            "positive and latent_image that its sampler gets, or disconnect clip."
        )
    latent_format = model.get_model_object("latent_format")
    height, width = (max(2, side // latent_format.spacial_downscale_ratio) for side in (size.height, size.width))
    if with_sound := family_of(model).latents:
        return NestedTensor([torch.zeros(shape, device=device) for shape in with_sound(size.frames, height, width)])
    frames = (
        [(size.frames - 1) // latent_format.temporal_downscale_ratio + 1]
        if latent_format.latent_dimensions == 3
        else []
    )
    return torch.zeros(1, latent_format.latent_channels, *frames, height, width, device=device)


def parts_of(samples: Any) -> list[Tensor]:
    return list(samples.unbind()) if getattr(samples, "is_nested", False) else [samples]


def tokens_of(model: Any, samples: Any, extras: Mapping[str, Any]) -> int:
    """About how many tokens the model makes of this latent and of the reference pictures in a prompt's `extras`."""
    return sum(_tokens_in(model, latent) for latent in (samples, *extras.get("reference_latents", ())))


def _tokens_in(model: Any, samples: Any) -> int:
    shape = parts_of(samples)[0].shape
    patch = getattr(root_of(model.model)[0], "patch_size", None)
    if not isinstance(patch, int | tuple | list):
        scale = getattr(getattr(model.model, "latent_format", None), "spacial_downscale_ratio", _TOKEN_SIDE)
        patch = max(1, _TOKEN_SIDE // scale)
    patch_area = patch**2 if isinstance(patch, int) else math.prod(patch)
    positions_per_token = patch_area if len(shape) >= 4 else 1
    return max(1, shape[0] * math.prod(shape[2:]) // positions_per_token)


def as_sampled(model: Any, latent: Mapping[str, Any]) -> Any:
    """Return the samples as the sampler will see them. ComfyUI resizes an empty latent of another model family."""
    ratios = [latent.get(f"downscale_ratio_{kind}") for kind in ("spacial", "temporal")]
    return (
        comfy.sample.fix_empty_latent_channels(model, latent["samples"], *ratios) if any(ratios) else latent["samples"]
    )


def takes_a_picture(model: Any) -> bool:
    """Return whether the model takes an image besides its latent, as image-to-video and inpainting models do."""
    config = getattr(getattr(model.model, "model_config", None), "unet_config", {})
    latent_format = getattr(model.model, "latent_format", None)
    # Chroma has an `in_dim` too, but it is the size of a patch.
    is_wider = (
        latent_format is not None
        and latent_format.latent_dimensions == 3
        and config.get("in_dim", 0) > latent_format.latent_channels
    )
    return (
        is_wider
        or any(map(_WITH_PICTURE.search, config_classes(model)))
        or bool(getattr(model.model, "concat_keys", ()))
    )


def sampling_bytes(model: Any, samples: Any, extras: Mapping[str, Any]) -> int:
    """Return the memory that ComfyUI keeps free to sample this latent, with a prompt's `extras` such as images."""
    parts = parts_of(samples)  # ComfyUI joins the parts of a nested latent into a single row.
    shape = parts[0].shape if len(parts) == 1 else (len(parts[0]), 1, sum(part[0].numel() for part in parts))
    cond_shapes = {name: [size] for name, size in model.model.extra_conds_shapes(**extras).items()}
    return int(model.model.memory_required(list(shape), cond_shapes=cond_shapes))
