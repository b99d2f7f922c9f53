"""Check a kernel against the reference, which dequantizes the weight and multiplies in float."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..layouts import LAYOUTS, decode, rotation_of
from ..layouts.merged import base_of
from ..layouts.rotation import rotate
from ..layouts.slabs import TILE, slabs
from ..layouts.stacked import STACKED
from ..packed import Packed

_TOKENS = 32
_FP8_TOLERANCE, _MAX_TOLERANCE = 0.026, 0.04
_GAINS = (1, 1 / 64, 64)
"""Factors to try on the test input, to bring the output of a very large or small weight into float16's range."""


class InconclusiveCheck(Exception):
    """This weight cannot show whether a kernel is correct, for example because it is all zeros."""


def _probe(weight: Packed, dtype: torch.dtype) -> Tensor:
    """Make a test input that is -1, 0 or 1 times one step after the kernel's own rotation and smoothing.

    Every format holds such an input exactly, so the tolerance need not allow for activation quantization, even at 4
    bits.
    """
    generator = torch.Generator("cpu").manual_seed(0)
    signs = torch.randint(-1, 2, (_TOKENS, weight.shape[1]), generator=generator, device="cpu")
    x = rotate(signs.to(weight.codes.device, torch.float32), rotation_of(weight))
    for name, part in weight.parts.items():
        if name in LAYOUTS[weight.layout].input_scales:
            x = x * (24 * part.float().mean())
        elif name in LAYOUTS[weight.layout].input_factors:
            x = x / torch.where(part == 0, 1, part.float())
    return x.to(dtype)


def _tolerance(weight: Packed) -> float:
    """Return the relative error that a kernel may add: about the format's own rounding error, 0.6% at 8 bits."""
    # No test input is exact for all of the pieces, but each piece is also checked by itself.
    if weight.layout == STACKED:
        return _MAX_TOLERANCE
    if LAYOUTS[weight.layout].is_fp8(weight):
        return _FP8_TOLERANCE
    bits = min(8, 8 * weight.codes.nbytes / (weight.shape[0] * weight.shape[1]))
    return min(_MAX_TOLERANCE, 1.5 * 2**-bits)


def _relative_error(got: Tensor, expected: Tensor) -> float:
    size = expected.abs().amax()  # Dividing by it keeps the squares within range.
    return (((got.float() - expected) / size).norm() / (expected / size).norm()).item()


def disagreement(
    run: Callable[[Tensor, Packed, Tensor | None], Tensor],
    weight: Packed,
    device: torch.device,
    dtype: torch.dtype,
    tokens: int = 0,
) -> str | None:
    """Run a kernel on some rows of the weight. Return what is wrong with its output, or None. Its errors propagate.

    With `tokens`, the kernel gets that many tokens and the whole weight, since a library picks its code path by shape.
    """
    pieces = slabs(weight, TILE)
    has_fixed_scale = any(name in weight.parts for name in LAYOUTS[base_of(weight).layout].input_scales)
    for index in sorted({0, len(pieces) // 2, len(pieces) - 1}, reverse=bool(tokens)):
        slab = pieces[index].to(device).map(Tensor.contiguous)
        values = decode(slab)
        for gain in _GAINS[: 1 if has_fixed_scale else None] if values.any() else ():
            x = _probe(base_of(slab), dtype)[: tokens or None] * gain
            with torch.autocast(device.type, enabled=False):
                product = torch.nn.functional.linear(x.float(), values)
            bias = product[0].to(dtype)
            expected = product + bias
            size = expected.abs().amax().item()
            if not 100 * torch.finfo(dtype).tiny < size < torch.finfo(dtype).max / 100:
                continue
            # A float matmul in half precision has an error too. The kernel is allowed twice that error on top.
            in_float = torch.nn.functional.linear(x, values.to(dtype), bias)
            tolerance = _tolerance(base_of(weight)) + 2 * _relative_error(in_float, expected)
            if tokens:
                rows, repeated = (
                    slice(index * TILE, index * TILE + len(bias)),
                    torch.arange(tokens, device=device) % len(x),
                )
                whole_bias = torch.nn.functional.pad(bias, (rows.start, weight.shape[0] - rows.stop))
                got, expected = run(x[repeated], weight.to(device), whole_bias)[:, rows], expected[repeated]
            else:
                got = run(x, slab, bias)
            error = _relative_error(got, expected)
            return None if error < tolerance else f"disagreed with the reference result by {error:.1%}"
    raise InconclusiveCheck
