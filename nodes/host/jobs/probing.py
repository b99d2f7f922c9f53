"""Measure the layers' effect inside ComfyUI's sampler, on a part of the latent, so that it fits in RAM."""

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
"""A picture of 768 pixels a side. The backward pass keeps each block's input in RAM, 0.6 MiB a token in Wan 14B."""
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
    """Copies, and without the caches that would carry a call's results into the sampler's next one."""
    options = {**kwargs.get("transformer_options", {}), "wrappers": {}, "prefetch_dynamic_vbars": False}
    options |= without_caches
    args, kwargs = tree_map_only(Tensor, torch.clone, (args, {**kwargs, "transformer_options": None}))
    return args, {**kwargs, "transformer_options": options}


def _middle(tensor: Tensor, axis: int, share: float) -> Tensor:
    """Sides stay multiples of what patches and a UNet's halvings need."""
    side = tensor.shape[axis]
    step = 8 if side * share >= 32 else 2
    kept = min(side, max(step, int(side * share) // step * step))
    return tensor.narrow(axis, (side - kept) // 4 * 2, kept)


@dataclass(frozen=True)
class Crop:
    side: float = 1.0
    """The share of the height and of the width."""
    frames: int = 0
    """The first so many, or all."""

    def of(self, args: Any, kwargs: dict[str, Any]) -> Arguments:
        """Cuts the latent, and all that is laid over it: references, masks, and a time for each frame or token."""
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
    """Those to try, the best first."""
    share, found = PROBE_TOKENS / max(1, tokens), []
    if share < 1 and latent.ndim == 5 and (frames := latent.shape[2]) > 2:
        kept = max(2, round(frames * share ** (1 / 3)))
        found.append(Crop(math.sqrt(share * frames / kept), kept))
    if share < 1 and latent.ndim >= 4:
        found.append(Crop(math.sqrt(share)))
    return found + [Crop()] * (tokens <= _UNCROPPED_TOKENS or latent.ndim < 4)


class Prober:
    """The further calls of a diffusion model that a calibration takes. Each is given the sampler's own arguments."""

    def __init__(self, recorder: Recorder, model: Any, wanted: bool, without_caches: Mapping[str, Any]) -> None:
        self._recorder, self._model, self._wanted, self._without_caches = recorder, model, wanted, without_caches
        self._crop: Crop | None = None
        self._is_prepared = False

    def _run(self, crop: Crop, args: Any, kwargs: dict[str, Any]) -> None:
        args, kwargs = crop.of(*_for_side_call(args, kwargs, self._without_caches))
        self._model.forward(*args, **kwargs)

    def _runs(self, crop: Crop, args: Any, kwargs: dict[str, Any]) -> bool:
        with contextlib.suppress(Exception), self._recorder.paused():  # Some conditionings cannot be cut.
            if crop != Crop():
                self._run(crop, args, kwargs)
            return True
        return False

    def prepare(self, args: Any, kwargs: dict[str, Any]) -> None:
        if self._is_prepared or not (self._wanted or self._recorder.is_cramped):
            return
        self._is_prepared = True
        with self._recorder.rehearsal() as tokens:
            self._run(Crop(), args, kwargs)
        if self._wanted:
            tried = crops(tensors_in(args)[0], max(tokens.values(), default=0))
            self._crop = next((crop for crop in tried if self._runs(crop, args, kwargs)), None)
            if self._crop is None:
                self._recorder.warn(
                    "The layers' effect was not measured, as this model's inputs cannot be cut down to the "
                    f"{PROBE_TOKENS} tokens that it takes. Give a smaller latent_image."
                )

    def probe(self, args: Any, kwargs: dict[str, Any], seed: int) -> None:
        if self._crop is not None:
            args, kwargs = self._crop.of(*_for_side_call(args, kwargs, self._without_caches))
            kwargs["transformer_options"]["optimized_attention_override"] = _torch_attention
            probe(self._recorder, self._model, args, kwargs, seed)
            if self._crop != Crop():  # Its copies may lie in cycles, which Python would collect only much later.
                gc.collect()
