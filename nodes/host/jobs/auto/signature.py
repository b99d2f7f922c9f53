"""A signature is a few measured numbers that tell whether a cached calibration still suits a run.

A calibration stays useful for the same weights under other LoRAs, prompts, sizes and schedules, so those are not part
of its cache key. Only a large change in the layers' inputs needs a new one, and comparing signatures finds it.
"""

import math
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from quant_core.calibration.record import spread
from quant_core.errors import first_line, logger
from quant_core.pipeline.run_details import RecalibrationReason

from ..calibrate import RUN_TIME_PATCHES
from ..sampling import Sampling
from .latents import parts_of

Signature = dict[str, list[list[float]]]
"""For each name of a `RecalibrationReason`, the vectors that reveal that cause."""
_TOLERANCES = {
    RecalibrationReason.ENCODER: 0.4,
    RecalibrationReason.SIGMAS: 0.4,
    RecalibrationReason.LORAS: 0.35,
    RecalibrationReason.PATCHES: 0.2,
    RecalibrationReason.LATENT: 0.5,
}
"""The distance up to which two vectors count as alike. Rounding an encoder to 4 bits moves its vector by about 0.2."""
_TOKENS, _CHANNELS, _LATENT_VALUES = 16, 64, 256
_SETTINGS = {"model_sampling", "manual_cast_dtype"}
"""Object patches that add no code to the model."""
_NO_OPTIONS: dict[str, Any] = {"transformer_options": {}}


def difference(stored: Mapping[str, Any], now: Signature) -> RecalibrationReason | None:
    for cause, tolerance in _TOLERANCES.items():
        old, new = stored.get(cause.name, []), now.get(cause.name, [])
        if list(map(len, old)) != list(map(len, new)) or not all(d <= tolerance for d in map(math.dist, old, new)):
            return cause
    return None


def _sampled(values: Tensor, count: int) -> Tensor:
    return values[..., sorted(spread(values.shape[-1], count))].float().cpu().nan_to_num(0, 0, 0)


def of_conditioning(conditioning: Sequence[Any]) -> list[list[float]]:
    """Return the direction and the log of the norm, for a conditioning's first tokens and for its pooled output."""
    tokens, extras = conditioning[0]
    vectors = []
    for output in (part for part in (tokens, extras.get("pooled_output")) if isinstance(part, Tensor)):
        rows = _sampled(output.reshape(-1, output.shape[-1])[:_TOKENS], _CHANNELS)
        # Each token counts alike, since a few tokens of a language model are far larger than the rest.
        directions = torch.nn.functional.normalize(rows, dim=1) / math.sqrt(len(rows))
        vectors.append([*directions.flatten().tolist(), math.log(rows.norm(dim=1).median() + 1e-6) / 2])
    return vectors


def of_sigmas(model: Any, sigmas: Tensor | None) -> list[list[float]]:
    """The share of noise at the first step and after the last. A shift or a step more hardly moves either."""
    if sigmas is None:
        return [[1.0], [0.0]]
    is_flow = model.get_model_object("model_sampling").sigma_max < 1.01
    return [[sigma if is_flow else sigma / (1 + sigma)] for sigma in (sigmas.max().item(), sigmas.min().item())]


def across_the_schedule(model: Any) -> Tensor:
    """A few sigmas from pure noise to none, so that a patch which acts on a part of the schedule shows too."""
    top, shares = float(model.get_model_object("model_sampling").sigma_max), torch.tensor([0.9, 0.7, 0.45, 0.2, 0.0])
    return torch.cat([torch.tensor([top]), shares if top < 1.01 else shares / (1 - shares)])


def has_code_patches(model: Any) -> bool:
    others = [getattr(model, name) for name in RUN_TIME_PATCHES if name not in ("object_patches", "model_options")]
    return bool(any(others) or model.object_patches.keys() - _SETTINGS or model.model_options != _NO_OPTIONS)


def of_patches(model: Any, short_run: Sampling) -> list[list[float]]:
    """Return two vectors: the model's prediction type, and how other nodes' code changes a short run's result."""
    schedule, sigma, one = model.get_model_object("model_sampling"), torch.full((1,), 0.5), torch.ones(1, 1)
    scaling = torch.cat([schedule.calculate_input(sigma, one), schedule.calculate_denoised(sigma, one, one)])
    # The factor of 10 puts any other prediction type past the tolerance.
    prediction = (10 * scaling).flatten().tolist()
    if not has_code_patches(model):
        return [prediction, [0.0] * _LATENT_VALUES]
    patched = model.clone()
    patched.patches, patched.patches_uuid = {}, uuid.uuid4()  # LoRAs are measured on the weights instead.
    plain = patched.clone()
    for name in RUN_TIME_PATCHES:
        setattr(plain, name, None if name == "forced_hooks" else {})
    plain.model_options = {"transformer_options": {}}
    plain.object_patches = {name: value for name, value in model.object_patches.items() if name in _SETTINGS}
    try:
        before, after = (parts_of(short_run.run(each)["samples"])[0].flatten() for each in (plain, patched))
    except Exception as error:  # A patch may hold a mask of its own size, or the model may need a picture.
        logger.warning(
            "Quant Core: the effect of the model's patches was not measured (%s), so a cached calibration is used as "
            "if there were none. Turn recalibrate on to make a new one.",
            first_line(error),
        )
        return [prediction, [0.0] * _LATENT_VALUES]
    before, after = _sampled(before, _LATENT_VALUES), _sampled(after, _LATENT_VALUES)
    return [prediction, ((after - before) / before.norm().clamp(min=1e-9)).tolist()]
