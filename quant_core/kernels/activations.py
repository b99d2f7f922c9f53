"""Activation quantization: a Hadamard rotation, then round-to-nearest integers with one scale for each token."""

import torch
from torch import Tensor

from ..layouts.rotation import rotate, rotate_in_two_steps

CACHED_VALUES = 1 << 18
"""Elementwise passes over this many values stay in a CPU's cache."""
_REFERENCE_TOKENS = 128
"""Up to this many tokens are rotated in one matmul, which reproduces comfy-kitchen's reference bit for bit.

For more tokens, that matmul would take as long as the layer's integer matmul itself.
"""


def _round(x: Tensor, bits: int, codes: Tensor) -> Tensor:
    """Write the codes, and return the scales. The dtype of each step is that of comfy-kitchen's reference."""
    max_code, work = (1 << bits - 1) - 1, x.abs()
    largest = work.amax(-1, keepdim=True)
    scales = largest.clamp_(min=1e-10).div_(max_code) if bits == 4 else largest.float().div_(max_code).clamp_(min=1e-30)
    torch.div(x, scales.to(x.dtype), out=work).round_()
    if x.dtype != torch.float32:  # Only a half-precision quotient can exceed the largest code.
        work.clamp_(-128 if bits == 8 else -max_code, max_code)
    codes.copy_(work)
    return scales.float()


def round_tokens(x: Tensor, rotation: int, bits: int) -> tuple[Tensor, Tensor]:
    """Return the int8 codes [tokens, inputs] of the rotated input, and their float32 scales [tokens, 1]."""
    codes = torch.empty_like(x, dtype=torch.int8)
    if len(x) <= _REFERENCE_TOKENS:
        return codes, _round(rotate(x, rotation), bits, codes)
    step = max(1, CACHED_VALUES // x.shape[1]) if x.is_cpu else len(x)
    scales = [
        _round(rotate_in_two_steps(x[start : start + step], rotation), bits, codes[start : start + step])
        for start in range(0, len(x), step)
    ]
    return codes, torch.cat(scales)
