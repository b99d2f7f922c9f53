"""Measures the layers' sensitivities inside ComfyUI's sampler.

A probe needs a backward pass, so it runs on a crop of the latent in order to fit in RAM.
"""

import contextlib
import gc
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import comfy.ldm.modules.attention
import comfy.model_management
import comfy.ops
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from quant_core.calibration import Recorder
from quant_core.calibration.replay import tensors_in

PROBE_TOKENS = 2304
"""The tokens of a 768 x 768 image. The backward pass keeps each block's input in RAM: 0.6 MiB a token in Wan 14B."""
_UNCROPPED_TOKENS = 2 * PROBE_TOKENS
Arguments = tuple[Any, dict[str, Any]]


@contextlib.contextmanager
def _streamed_weight(layer: Any, like: Tensor) -> Iterator[Tensor]:
    if not hasattr(layer, "weight_function"):
        yield layer.weight
        return
    weight, bias, stream = comfy.ops.cast_bias_weight(layer, like, offloadable=True)
    try:
        yield weight
    finally:
        comfy.ops.uncast_bias_weight(layer, weight, bias, stream)


def probe(recorder: Recorder, model: Any, args: Any, kwargs: Any, seed: int) -> None:
    # The flag turns ComfyUI's fused operations, which have no gradient, into plain ones.
    before, comfy.model_management.in_training = comfy.model_management.in_training, True
    try:
        recorder.probe(model, args, kwargs, seed, _streamed_weight)
    finally:
        comfy.model_management.in_training = before


def _torch_attention(chosen: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Of ComfyUI's attention functions, the one that is sure to have a gradient."""
    return comfy.ldm.modules.attention.attention_pytorch(*args, **kwargs)


def _for_side_call(args: Any, kwargs: dict[str, Any], without_caches: Mapping[str, Any]) -> Arguments:
    """Copy the arguments, and turn off the caches that would carry an extra call's results into the next step."""
    options = {**kwargs.get("transformer_options", {}), "wrappers": {}, "prefetch_dynamic_vbars": False}
    options |= without_caches
    args, kwargs = tree_map_only(Tensor, torch.clone, (args, {**kwargs, "transformer_options": None}))
    return args, {**kwargs, "transformer_options": options}


def _middle(tensor: Tensor, axis: int, share: float) -> Tensor:
    """Crop an axis to about this share, around its middle. The length stays divisible by patch and UNet strides."""
    side = tensor.shape[axis]
    step = 8 if side * share >= 32 else 2
    kept = min(side, max(step, int(side * share) // step * step))
    return tensor.narrow(axis, (side - kept) // 4 * 2, kept)


@dataclass(frozen=True)
class Crop:
    """A part of the latent. The default is the whole latent."""

    side: float = 1.0
    """The share of the height and of the width."""
    frames: int = 0
    """How many frames to keep from the start, or 0 for all."""

    def of(self, args: Any, kwargs: dict[str, Any]) -> Arguments:
        """Crop the latent, and all inputs that align with it: references, masks and per-frame or per-token times."""
        if self == Crop():
            return args, kwargs
        latent, times = tensors_in(args)[0], args[1]

        def cut(tensor: Tensor) -> Tensor:
            is_like = tensor.ndim == latent.ndim and tensor.shape[1] == latent.shape[1]
            if tensor.ndim < 4 or not (is_like or tensor.shape[-2:] == latent.shape[-2:]):
                return tensor
            if self.frames and tensor.ndim >= 5:
                tensor = tensor[..., : self.frames, :, :]
            return _middle(_middle(tensor, -1, self.side), -2, self.side).contiguous()

        if isinstance(times, Tensor) and times.ndim > 1 and times.shape[1] == math.prod(latent.shape[2:]):
            times = cut(times.reshape(len(times), 1, *latent.shape[2:])).reshape(len(times), -1, *times.shape[2:])
        elif isinstance(times, Tensor) and times.ndim == 2 and self.frames and times.shape[1] == latent.shape[2]:
            times = times[:, : self.frames]
        options = {"transformer_options": kwargs["transformer_options"]}
        args, kwargs = tree_map_only(Tensor, cut, ((args[0], times, *args[2:]), kwargs))
        return args, {**kwargs, **options, "control": None}


def crops(latent: Tensor, tokens: int) -> list[Crop]:
    """Return the crops to try, the best first."""
    share, candidates = PROBE_TOKENS / max(1, tokens), []
    if share < 1 and latent.ndim == 5 and (frames := latent.shape[2]) > 2:
        kept = max(2, round(frames * share ** (1 / 3)))
        candidates.append(Crop(math.sqrt(share * frames / kept), kept))
    if share < 1 and latent.ndim >= 4:
        candidates.append(Crop(math.sqrt(share)))
    if tokens <= _UNCROPPED_TOKENS or latent.ndim < 4:
        candidates.append(Crop())
    return candidates


class Prober:
    """Makes the extra calls of a diffusion model that a calibration needs, with the sampler's own arguments."""

    def __init__(self, recorder: Recorder, model: Any, measure: bool, without_caches: Mapping[str, Any]) -> None:
        self._recorder, self._model, self._measure, self._without_caches = recorder, model, measure, without_caches
        self._crop: Crop | None = None
        self._is_prepared = False

    def _run(self, crop: Crop, args: Any, kwargs: dict[str, Any]) -> None:
        args, kwargs = crop.of(*_for_side_call(args, kwargs, self._without_caches))
        self._model.forward(*args, **kwargs)

    def _accepts(self, crop: Crop, args: Any, kwargs: dict[str, Any]) -> bool:
        with contextlib.suppress(Exception), self._recorder.paused():  # Some conditionings cannot be cut.
            if crop != Crop():
                self._run(crop, args, kwargs)
            return True
        return False

    def prepare(self, args: Any, kwargs: dict[str, Any]) -> None:
        """At the first call, count each layer's tokens and find a crop that the model accepts."""
        if self._is_prepared or not (self._measure or self._recorder.is_cramped):
            return
        self._is_prepared = True
        with self._recorder.rehearsal() as tokens:
            self._run(Crop(), args, kwargs)
        if self._measure:
            tried = crops(tensors_in(args)[0], max(tokens.values(), default=0))
            self._crop = next((crop for crop in tried if self._accepts(crop, args, kwargs)), None)
            if self._crop is None:
                self._recorder.warn(
                    "The sensitivity of the layers was not measured, because this model's inputs cannot be cropped to "
                    f"{PROBE_TOKENS} tokens. Formats that are chosen from this calibration may give lower quality. "
                    "Give a smaller latent_image."
                )

    def probe(self, args: Any, kwargs: dict[str, Any], seed: int) -> None:
        if self._crop is not None:
            args, kwargs = self._crop.of(*_for_side_call(args, kwargs, self._without_caches))
            kwargs["transformer_options"]["optimized_attention_override"] = _torch_attention
            probe(self._recorder, self._model, args, kwargs, seed)
            # The cropped copies may be in reference cycles, which Python would collect only much later.
            if self._crop != Crop():
                gc.collect()
