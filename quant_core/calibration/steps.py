"""How much each denoising step counts in a calibration.

An error at an early step changes the layout of the image, and every later step builds on it. One at a late step stays
as small as it was. On a trained DDPM, the effect of a step on the finished image, measured by a backward pass through
the whole sampler, is close to proportional to its ratio of noise to signal. That ratio is known without any such pass.
"""

import math

from ..errors import QuantError

_LEAST_NOISE, _MOST_NOISE = 0.2, 20.0
"""No step counts for less than a hundredth of another, so that the steps that draw fine detail are still fitted."""


def step_weight(noise_level: float) -> float:
    """Return a weight of at most 1. `noise_level` is the ratio of noise to signal in amplitude, and may be infinite."""
    if math.isnan(noise_level) or noise_level < 0:
        raise QuantError(f"A noise level must be 0 or more, not {noise_level}.")
    return min(max(noise_level, _LEAST_NOISE), _MOST_NOISE) / _MOST_NOISE
