"""Codes that a tool has cast to a float dtype along with the rest of a model."""

import math

import torch
from torch import Tensor


def as_codes(values: Tensor, dtype: torch.dtype) -> Tensor | None:
    """The values in a dtype of one byte, if it holds every one of them."""
    codes = values.to(dtype)
    return codes if values.is_meta or torch.equal(codes.to(values.dtype), values) else None


def codes_or_weights(values: Tensor, dtype: torch.dtype, top_code: float, top_scale: Tensor) -> Tensor:
    """Floats beside scales, as codes of the dtype if they are codes, and else as they are.

    A config calls both compressed. But codes reach about `top_code`, and weights that times the largest scale.
    """
    if values.is_meta or not values.any():
        return values
    top, scale = max(abs(end.item()) for end in values.aminmax()) / top_code, top_scale.item()
    is_close = not dtype.is_floating_point and 0.5 < scale < 2  # Then only whole numbers tell codes from weights.
    if not (is_close or (0 < scale < math.inf and abs(math.log(top)) < abs(math.log(top / scale)))):
        return values
    if (codes := as_codes(values, dtype)) is None and top > 4 * scale:
        raise ValueError("its float values are far too large for its scales, and yet they are not codes")
    return values if codes is None else codes
