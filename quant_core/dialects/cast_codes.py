"""Recover quantized codes that a tool has cast to a float dtype along with the rest of a model."""

import math

import torch
from torch import Tensor


def as_codes(values: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Cast the values to a one-byte dtype. Returns None unless that dtype holds all of them exactly."""
    codes = values.to(dtype)
    return codes if values.is_meta or torch.equal(codes.to(values.dtype), values) else None


def codes_or_weights(values: Tensor, dtype: torch.dtype, top_code: float, top_scale: Tensor) -> Tensor:
    """Decide whether a float tensor beside scales holds cast codes or real weights. Codes are returned in `dtype`.

    A config calls both "compressed". But codes reach about `top_code`, while weights reach about `top_code *
    top_scale`.
    """
    if values.is_meta or not values.any():
        return values
    relative_max, scale = max(abs(end.item()) for end in values.aminmax()) / top_code, top_scale.item()
    # With a scale near 1, the only sign of codes is that they are integers.
    is_scale_near_one = not dtype.is_floating_point and 0.5 < scale < 2
    if not (
        is_scale_near_one
        or (0 < scale < math.inf and abs(math.log(relative_max)) < abs(math.log(relative_max / scale)))
    ):
        return values
    if (codes := as_codes(values, dtype)) is None and relative_max > 4 * scale:
        raise ValueError("its values are far too large for its scales, but are not quantized values either")
    return values if codes is None else codes
