"""The size and the schedule that suit a family of models, for calibrating it and for sampling it afterwards."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import comfy.sample
import torch
from comfy.nested_tensor import NestedTensor
from torch import Tensor

from quant_core.errors import QuantError

from ...runtime.model import root_of

_VIDEO = re.compile(r"WAN|Video|LTX|Cosmos(T2V|I2V)|Mochi|MiniMaxH3|SeedVR|SVD|Kandinsky5$")
_PICTURE = re.compile(r"Image|T2I")
_GUIDED = re.compile(r"SD[123X]|WAN|QwenImage$|Chroma|LTXV|Cosmos|Mochi|PixArt|AuraFlow|Anima")
"""Families that are mostly sampled with a negative prompt."""
_WITH_PICTURE = re.compile(r"I2V|Inpaint|img2vid")
_NOT_PICTURES = re.compile(r"Audio|ACEStep|Hunyuan3D|TripoSplat")
_TOKEN_SIDE = 16
"""In pixels, for most models."""


@dataclass(frozen=True)
class Canvas:
    width: int
    height: int
    frames: int = 1

    def halved(self) -> "Canvas":
        """In its area."""
        return replace(self, width=self.width * 45 // 64 // 32 * 32, height=self.height * 45 // 64 // 32 * 32)


@dataclass(frozen=True)
class Habit:
    calibrating: Canvas
    working: Canvas
    steps: int
    cfg: float


def _names(model: Any) -> list[str]:
    return [cls.__name__ for cls in type(getattr(model.model, "model_config", None)).__mro__]


def makes_pictures(model: Any) -> bool:
    return hasattr(model.model, "latent_format") and not any(map(_NOT_PICTURES.search, _names(model)))


def habit_of(model: Any) -> Habit:
    names = _names(model)
    cfg = 3.0 if any(map(_GUIDED.match, names)) else 1.0
    if any(map(_VIDEO.search, names)) and not _PICTURE.search(names[0]):
        return Habit(Canvas(640, 384, 17), Canvas(832, 480, 81), 6, cfg)
    if any(name.startswith(("SD1", "SD2")) for name in names):
        return Habit(Canvas(512, 512), Canvas(768, 768), 8, cfg)
    return Habit(Canvas(768, 768), Canvas(1024, 1024), 8, cfg)


def empty_latent(model: Any, canvas: Canvas, device: str = "cpu") -> Any:
    if not makes_pictures(model):
        raise QuantError(
            "This model makes no pictures, so the shipped prompts and sizes do not suit it. Connect positive and "
            "latent_image, as for its sampler, or leave clip out."
        )
    form = model.get_model_object("latent_format")
    sides = [max(2, side // form.spacial_downscale_ratio) for side in (canvas.height, canvas.width)]
    frames = [(canvas.frames - 1) // form.temporal_downscale_ratio + 1] * (form.latent_dimensions == 3)
    if "MiniMaxH3" in _names(model):  # Pictures and sound. It takes 17 frames as 5 latent ones, after the first 2.
        clips = -(-canvas.frames // 17)
        shapes = ((1, 24, 5 * clips + 2, *sides), (1, 32, 2, round((17 * clips + 5) * 40 / 24)))
        return NestedTensor([torch.zeros(shape, device=device) for shape in shapes])
    video = torch.zeros(1, form.latent_channels, *frames, *sides, device=device)
    if "LTXAV" in _names(model):  # Without sound, half of its layers would not run.
        return NestedTensor([video, torch.zeros(1, 8, canvas.frames, 16, device=device)])
    return video


def parts_of(samples: Any) -> list[Tensor]:
    return list(samples.unbind()) if getattr(samples, "is_nested", False) else [samples]


def tokens_of(model: Any, samples: Any) -> int:
    """Roughly."""
    shape = parts_of(samples)[0].shape
    patch = getattr(root_of(model.model)[0], "patch_size", None)
    if not isinstance(patch, int | tuple | list):
        scale = getattr(getattr(model.model, "latent_format", None), "spacial_downscale_ratio", _TOKEN_SIDE)
        patch = max(1, _TOKEN_SIDE // scale)
    patch = 1 if len(shape) < 4 else patch**2 if isinstance(patch, int) else math.prod(patch)
    return max(1, shape[0] * math.prod(shape[2:]) // patch)


def as_sampled(model: Any, latent: Mapping[str, Any]) -> Any:
    """ComfyUI resizes an empty latent that was made for another family."""
    ratios = [latent.get(f"downscale_ratio_{kind}") for kind in ("spacial", "temporal")]
    return (
        comfy.sample.fix_empty_latent_channels(model, latent["samples"], *ratios) if any(ratios) else latent["samples"]
    )


def takes_a_picture(model: Any) -> bool:
    """Beside its latent, as image-to-video and inpainting models do."""
    config = getattr(getattr(model.model, "model_config", None), "unet_config", {})
    is_wider = "in_dim" in config and config["in_dim"] > model.model.latent_format.latent_channels
    return is_wider or any(map(_WITH_PICTURE.search, _names(model))) or bool(getattr(model.model, "concat_keys", ()))


def sampling_bytes(model: Any, samples: Any, extras: Mapping[str, Any]) -> int:
    """What ComfyUI keeps free for sampling this latent. `extras` are a prompt's, such as reference pictures."""
    parts = parts_of(samples)  # It joins those of a nested latent into a single row.
    shape = parts[0].shape if len(parts) == 1 else (len(parts[0]), 1, sum(part[0].numel() for part in parts))
    beside = {name: [size] for name, size in model.model.extra_conds_shapes(**extras).items()}
    return int(model.model.memory_required(list(shape), cond_shapes=beside))
