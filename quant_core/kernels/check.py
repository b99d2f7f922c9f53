"""Compare a kernel with the plain decoder on a small input."""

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
_FP8_ROUNDING, _LOOSEST = 0.026, 0.04
_GAINS = (1, 1 / 64, 64)
"""For the probe, to bring the product of a large or small weight into the range of float16."""


class CannotTell(Exception):
    """The weight's product says nothing of a kernel, as when it is all zero."""


def _probe(weight: Packed, dtype: torch.dtype) -> Tensor:
    """An input that reaches a kernel's rounding as -1, 0 or 1 times a step that every format holds exactly.

    So the rounding of the input needs no allowance, even in a kernel that rounds it to 4 bits.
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
    """A kernel may add about as much error as rounding a normal weight to the format does: 0.6% at 8 bits."""
    if weight.layout == STACKED:  # No one probe is exact for all of its pieces, but each piece has its own check.
        return _LOOSEST
    if LAYOUTS[weight.layout].is_fp8(weight):
        return _FP8_ROUNDING
    bits = min(8, 8 * weight.codes.nbytes / (weight.shape[0] * weight.shape[1]))
    return min(_LOOSEST, 1.5 * 2**-bits)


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
    """What is wrong with the kernel's product for some of the weight's rows, if anything. Raises as the kernel does.

    With `tokens`, the kernel gets that many and the whole weight, since a library picks its code by the shape.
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
            # Half precision costs a float product some accuracy too. A kernel is allowed twice as much of that.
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
            return None if error < tolerance else f"disagreed with the plain decoder by {error:.1%}"
    raise CannotTell
