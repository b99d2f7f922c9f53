"""How much each denoising step counts in a calibration.

An error at an early step changes the layout of the image, and every later step builds on it. One at a late step stays
as small as it was. On a trained DDPM, weights that grow with the noise level serve as well as weights that are measured
by a backward pass through the whole sampler, and they cost nothing.
"""

import math

from ..errors import QuantError

_LEAST_NOISE, _MOST_NOISE = 0.2, 60.0
"""The limits keep every step in the fit: the last one counts for a seventeenth of the first, or more."""


def step_weight(noise_level: float) -> float:
    """Return a weight of at most 1. `noise_level` is the ratio of noise to signal in amplitude, and may be infinite."""
    if math.isnan(noise_level) or noise_level < 0:
        raise QuantError(f"A noise level must be 0 or more, not {noise_level}.")
    return math.sqrt(min(max(noise_level, _LEAST_NOISE), _MOST_NOISE) / _MOST_NOISE)
