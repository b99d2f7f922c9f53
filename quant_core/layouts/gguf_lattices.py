"""Decoders for GGUF's IQ1, IQ2 and IQ3 types, in which an index picks four or eight values from a fixed lattice.

The lattices come from the `gguf` package. A decoder takes the blocks `b` as uint8 [blocks, bytes] and returns float32
[blocks, 256]. Each docstring lists the fields of a block, apart from its float16 scale.
"""

import functools

import torch
from torch import Tensor

from ..support.libraries import require
from .gguf_fields import fields, half_at, looked_up, scaled

_SIGNS = tuple(-1.0 if byte >> bit & 1 else 1.0 for byte in range(256) for bit in range(8))
_EVEN_SIGNS = tuple(_SIGNS[8 * (bits | bits.bit_count() % 2 << 7) + bit] for bits in range(128) for bit in range(8))
"""The sign patterns for types that store seven of eight signs. The eighth makes the number of minus signs even."""


@functools.cache
def _lattice(kind: str) -> tuple[tuple[float, ...], int]:
    """Return the lattice's values, flattened, and the number of values in one point."""
    block_type = getattr(require("gguf.quants"), kind)
    block_type.init_grid()
    return tuple(block_type.grid.flatten().tolist()), block_type.grid.shape[-1]


@functools.cache
def _shifted_lattice() -> tuple[float, ...]:
    """Return IQ1's points shifted by +1/8, followed by the same points shifted by -1/8."""
    return tuple(value + shift for shift in (0.125, -0.125) for value in _lattice("IQ1_S")[0])


def _words(data: Tensor, size: int) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.int16 if size == 2 else torch.int32).int()


def _four_fields(words: Tensor, bits: int) -> Tensor:
    return torch.stack([words >> bits * place & (1 << bits) - 1 for place in range(4)], dim=2).flatten(1)


def _signed(kind: str, indices: Tensor, signs: Tensor, table: tuple[float, ...]) -> Tensor:
    return looked_up(indices, *_lattice(kind)).mul_(looked_up(signs, table, 8))


def _steps(b: Tensor, nibbles: Tensor, unit: float) -> Tensor:
    return half_at(b, 0) * (nibbles + 0.5) * unit


def iq2_xxs(b: Tensor) -> Tensor:
    """For each 32 values: four 8-bit indices, then a 32-bit word with four 7-bit sign fields and a 4-bit scale."""
    runs = b[:, 2:].unflatten(1, (8, 8))
    words = _words(runs[..., 4:].flatten(1), 4)
    values = _signed("IQ2_XXS", runs[..., :4], _four_fields(words, 7), _EVEN_SIGNS)
    return scaled(values, _steps(b, words >> 28 & 15, 0.25))


def iq2_xs(b: Tensor) -> Tensor:
    """For each 8 values, a word with a 9-bit index and 7 sign bits. Then a 4-bit scale for each 16 values."""
    words = _words(b[:, 2:66], 2)
    values = _signed("IQ2_XS", words & 511, words >> 9 & 127, _EVEN_SIGNS)
    return scaled(values, _steps(b, fields(b[:, 66:], 1, 4), 0.25))


def iq2_s(b: Tensor) -> Tensor:
    """The indices' low bytes, the signs, the indices' two high bits, and the scales."""
    indices = b[:, 2:34] | fields(b[:, 66:74], 1, 2).int() << 8
    return scaled(_signed("IQ2_S", indices, b[:, 34:66], _SIGNS), _steps(b, fields(b[:, 74:], 1, 4), 0.25))


def iq3_xxs(b: Tensor) -> Tensor:
    """An index for each 4 values, and then words as in IQ2_XXS."""
    words = _words(b[:, 66:], 4)
    values = _signed("IQ3_XXS", b[:, 2:66], _four_fields(words, 7), _EVEN_SIGNS)
    return scaled(values, _steps(b, words >> 28 & 15, 0.5))


def iq3_s(b: Tensor) -> Tensor:
    """The indices' low bytes, their ninth bits, the signs, and the scales."""
    indices = b[:, 2:66] | fields(b[:, 66:74], 1, 1).int() << 8
    return scaled(_signed("IQ3_S", indices, b[:, 74:106], _SIGNS), half_at(b, 0) * (2 * fields(b[:, 106:], 1, 4) + 1))


def iq1_s(b: Tensor) -> Tensor:
    """The indices' low bytes. Then, for each 32 values, four times three high bits, a scale and the shift's sign."""
    words = _words(b[:, 34:], 2)
    high = _four_fields(words, 3) | (words >> 12 & 8).repeat_interleave(4, 1)
    return scaled(looked_up(b[:, 2:34] | high << 8, _shifted_lattice(), 8), half_at(b, 0) * (2 * (words >> 12 & 7) + 1))


def iq1_m_scale(b: Tensor) -> Tensor:
    """Assemble IQ1_M's float16 scale from the top four bits of each of the last four words."""
    return half_at(b[:, 49::4] >> 4 | b[:, 51::4] & 240, 0)


def iq1_m(b: Tensor) -> Tensor:
    """The indices' low bytes, then nibbles with an index's three high bits and the shift's sign, then 3-bit scales."""
    indices = b[:, :32] | fields(b[:, 32:48], 1, 4).int() << 8
    steps = 2 * _four_fields(_words(b[:, 48:], 2), 3) + 1
    return scaled(looked_up(indices, _shifted_lattice(), 8), iq1_m_scale(b) * steps)
