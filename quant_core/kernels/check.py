"""Compare a kernel with the plain decoder on a small input."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..layouts import LAYOUTS, decode, rotation_of
from ..layouts.merged import base_of
from ..layouts.rotation import rotate
from ..layouts.slabs import TILE, slabs
from ..packed import Packed

_TOKENS = 32
_TOLERANCE = 0.04
_GAINS = (1, 1 / 64, 64)
"""For the probe, to bring the product of a large or small weight into the range of float16."""


class CannotTell(Exception):
    """The weight's product says nothing of a kernel, as when it is all zero."""


def _probe(weight: Packed, dtype: torch.dtype) -> Tensor:
    """An input that reaches a kernel's rounding as -1, 0 or 1 times a step that every format holds exactly.

    So a kernel that rounds its input to 4 bits can be held to the same tolerance as one that does not round it.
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
        values = decode(slab, dtype)
        for gain in _GAINS[: 1 if has_fixed_scale else None] if values.any() else ():
            x = _probe(base_of(slab), dtype)[: tokens or None] * gain
            product = torch.nn.functional.linear(x, values).float()
            bias = product[0].to(dtype)
            expected = product + bias
            size = expected.abs().amax().item()
            if not 100 * torch.finfo(dtype).tiny < size < torch.finfo(dtype).max / 100:
                continue
            if tokens:
                rows, repeated = (
                    slice(index * TILE, index * TILE + len(bias)),
                    torch.arange(tokens, device=device) % len(x),
                )
                whole_bias = torch.nn.functional.pad(bias, (rows.start, weight.shape[0] - rows.stop))
                got, expected = run(x[repeated], weight.to(device), whole_bias)[:, rows], expected[repeated]
            else:
                got = run(x, slab, bias)
            error = (((got.float() - expected) / size).norm() / (expected / size).norm()).item()
            return None if error < _TOLERANCE else f"disagreed with the plain decoder by {error:.0%}"
    raise CannotTell
