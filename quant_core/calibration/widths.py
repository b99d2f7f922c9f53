"""Choose the block size of each input's Hessian, so that all of them fit in a given amount of memory."""

import math
from collections import Counter
from collections.abc import Sequence

from ..errors import QuantError, format_size, typable_gib
from ..support.vocabulary import input_name
from .record import SAMPLE_ROWS, SAMPLE_TOKENS
from .triangles import stored_shape

WIDEST, _NARROWEST = 4096, 64
"""With blocks above the widest, the solver's own matrices would take too much VRAM on a small card."""


def _sides(width: int) -> list[int]:
    """List the block sizes in rising order. Multiples of 64 are preferred, as they hold whole groups of scales."""
    divisors = [side for side in range(1, min(width, WIDEST) + 1) if width % side == 0]
    round_ones = [side for side in divisors if side == width or side % _NARROWEST == 0]
    narrowest = max(side for side in divisors if side <= _NARROWEST)
    return sorted({narrowest, *(round_ones or (side for side in divisors if side > narrowest))})


def statistics_bytes(widths: Sequence[int], distinct: Sequence[int], sides: dict[int, int]) -> int:
    covariances = sum(4 * count * math.prod(stored_shape(w, sides[w])) for w, count in Counter(distinct).items())
    return covariances + 2 * (SAMPLE_ROWS + SAMPLE_TOKENS) * sum(widths)


def least_bytes(widths: Sequence[int]) -> int:
    return statistics_bytes(widths, widths, {width: _sides(width)[0] for width in set(widths)})


def most_bytes(widths: Sequence[int]) -> int:
    return statistics_bytes(widths, widths, {width: _sides(width)[-1] for width in set(widths)})


def block_widths(widths: Sequence[int], memory: int, distinct: Sequence[int] | None = None) -> dict[int, int]:
    """Return the block size for each input width. `widths` lists each layer, and `distinct` each input."""
    if (needed := least_bytes(widths)) > memory:
        name = input_name("statistics_gb")
        least = f"a {name} of {typable_gib(needed)}" if name else f"{needed} bytes"
        raise QuantError(
            f"The statistics of this model take at least {format_size(needed)}. "
            f"Allow them that much memory: {least} or more."
        )
    wider = {width: _sides(width) for width in sorted(set(widths))}
    sides = {width: options.pop(0) for width, options in wider.items()}
    while left := [width for width, options in wider.items() if options]:
        width = min(left, key=lambda width: wider[width][0])
        tried = sides | {width: wider[width].pop(0)}
        if statistics_bytes(widths, widths if distinct is None else distinct, tried) <= memory:
            sides = tried
    return sides
