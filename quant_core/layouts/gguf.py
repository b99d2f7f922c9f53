"""The GGUF layout, with a decoder for each block type.

A decoder takes the blocks `b` as uint8 [blocks, bytes] and returns float32 [blocks, values].
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..packed import Packed
from . import gguf_lattices as lattices
from .base import Layout, register_layout
from .codes import E2M1_VALUES, fp8_to_float
from .gguf_fields import fields, half_at, looked_up, scaled

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1 = (*E2M1_VALUES, *(-value for value in E2M1_VALUES))


def _offset(codes: Tensor, offset: int) -> Tensor:
    return codes.view(torch.int8) - offset


def _levels(codes: Tensor) -> Tensor:
    return looked_up(codes, _IQ4_LEVELS)


def _five_bits(data: Tensor) -> Tensor:
    """Unpack 5-bit codes, stored as 4 bytes of fifth bits and then 16 bytes of low nibbles."""
    return fields(data[:, 4:], 16, 4) | fields(data[:, :4], 1, 1) << 4


def _q2_k(b: Tensor) -> Tensor:
    return scaled(fields(b[:, 16:80], 32, 2), half_at(b, 80) * (b[:, :16] & 15), -half_at(b, 82) * (b[:, :16] >> 4))


def _q3_k(b: Tensor) -> Tensor:
    scales = _offset(fields(b[:, 96:104], 8, 4) | fields(b[:, 104:108], 4, 2) << 4, 32)
    return scaled(_offset(fields(b[:, 32:96], 32, 2) | fields(b[:, :32], 32, 1) << 2, 4), half_at(b, 108) * scales)


def _with_six_bit_scales(codes: Tensor, b: Tensor) -> Tensor:
    """Apply the eight 6-bit scales and eight 6-bit minima that Q4_K and Q5_K pack into 12 bytes.

    The last four of each keep their two high bits in the top bits of the first four's bytes.
    """
    first, second, rest = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    scales = torch.cat((first & 63, rest & 15 | first >> 6 << 4), dim=1)
    minima = torch.cat((second & 63, rest >> 4 | second >> 6 << 4), dim=1)
    return scaled(codes, half_at(b, 0) * scales, -half_at(b, 2) * minima)


def _q5_k(b: Tensor) -> Tensor:
    return _with_six_bit_scales(fields(b[:, 48:], 32, 4) | fields(b[:, 16:48], 32, 1) << 4, b)


def _q6_k(b: Tensor) -> Tensor:
    codes = _offset(fields(b[:, :128], 64, 4) | fields(b[:, 128:192], 32, 2) << 4, 32)
    return scaled(codes, half_at(b, 208) * b[:, 192:208].view(torch.int8))


def _iq4_xs(b: Tensor) -> Tensor:
    scales = _offset(fields(b[:, 4:8], 1, 4) | fields(b[:, 2:4], 1, 2) << 4, 32)
    return scaled(_levels(fields(b[:, 8:], 16, 4)), half_at(b, 0) * scales)


def _digits(data: Tensor, count: int) -> Tensor:
    """Unpack base-3 digits. A byte divided by 256 is a base-3 fraction; the result is ordered by digit, then byte."""
    return torch.cat([(data * 3**place).to(torch.int16) * 3 >> 8 for place in range(count)], dim=1)


def _tq1_0(b: Tensor) -> Tensor:
    digits = torch.cat((_digits(b[:, :32], 5), _digits(b[:, 32:48], 5), _digits(b[:, 48:52], 4)), dim=1)
    return scaled(digits - 1, half_at(b, 52))


def _mxfp4_scale(b: Tensor) -> Tensor:
    return fp8_to_float(b[:, :1], "e8m0")


def _nvfp4(b: Tensor) -> Tensor:
    """A block starts with four unsigned e4m3 scales. ggml reads the byte for NaN as 0."""
    scales = fp8_to_float(b[:, :4] & 127, "e4m3").nan_to_num_(480).masked_fill_(b[:, :4] == 127, 0)
    return scaled(looked_up(fields(b[:, 4:], 8, 4), _E2M1), scales)


@dataclass(frozen=True)
class BlockType:
    """One GGUF type, whose blocks hold `values` weights in `size` bytes."""

    values: int
    size: int
    scale_offsets: tuple[int, ...]
    """The byte offsets of the block's float16 scales."""
    decode: Callable[[Tensor], Tensor]
    other_scale: Callable[[Tensor], Tensor] | None = None
    """Decodes a scale that is not a plain float16, so that it too can be checked for NaN and infinity."""


TYPES = {
    "Q8_0": BlockType(32, 34, (0,), lambda b: scaled(b[:, 2:].view(torch.int8), half_at(b, 0))),
    "Q4_0": BlockType(32, 18, (0,), lambda b: scaled(_offset(fields(b[:, 2:], 16, 4), 8), half_at(b, 0))),
    "Q4_1": BlockType(32, 20, (0, 2), lambda b: scaled(fields(b[:, 4:], 16, 4), half_at(b, 0), half_at(b, 2))),
    "Q5_0": BlockType(32, 22, (0,), lambda b: scaled(_offset(_five_bits(b[:, 2:]), 16), half_at(b, 0))),
    "Q5_1": BlockType(32, 24, (0, 2), lambda b: scaled(_five_bits(b[:, 4:]), half_at(b, 0), half_at(b, 2))),
    "Q2_K": BlockType(256, 84, (80, 82), _q2_k),
    "Q3_K": BlockType(256, 110, (108,), _q3_k),
    "Q4_K": BlockType(256, 144, (0, 2), lambda b: _with_six_bit_scales(fields(b[:, 16:], 32, 4), b)),
    "Q5_K": BlockType(256, 176, (0, 2), _q5_k),
    "Q6_K": BlockType(256, 210, (208,), _q6_k),
    "IQ4_NL": BlockType(32, 18, (0,), lambda b: scaled(_levels(fields(b[:, 2:], 16, 4)), half_at(b, 0))),
    "IQ4_XS": BlockType(256, 136, (0,), _iq4_xs),
    "IQ3_S": BlockType(256, 110, (0,), lattices.iq3_s),
    "IQ3_XXS": BlockType(256, 98, (0,), lattices.iq3_xxs),
    "IQ2_S": BlockType(256, 82, (0,), lattices.iq2_s),
    "IQ2_XS": BlockType(256, 74, (0,), lattices.iq2_xs),
    "IQ2_XXS": BlockType(256, 66, (0,), lattices.iq2_xxs),
    "IQ1_M": BlockType(256, 56, (), lattices.iq1_m, lattices.iq1_m_scale),
    "IQ1_S": BlockType(256, 50, (0,), lattices.iq1_s),
    "TQ1_0": BlockType(256, 54, (52,), _tq1_0),
    "TQ2_0": BlockType(256, 66, (64,), lambda b: scaled(_offset(fields(b[:, :64], 32, 2), 1), half_at(b, 64))),
    "MXFP4": BlockType(
        32, 17, (), lambda b: scaled(looked_up(fields(b[:, 1:], 16, 4), _E2M1), _mxfp4_scale(b)), _mxfp4_scale
    ),
    "NVFP4": BlockType(64, 36, (), _nvfp4),
}

TRITON_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")
"""The types that `kernels/triton_programs` can also decode."""


def blocks_of(weight: Packed) -> Tensor:
    """Return the codes as [blocks, bytes]. They are held as [O, bytes], or as [1, bytes] when blocks span rows."""
    return weight.codes.reshape(-1, TYPES[weight.settings["type"]].size)


def _decode(weight: Packed) -> Tensor:
    """Only NVFP4 uses the part `scale`, which is its global scale."""
    values = TYPES[weight.settings["type"]].decode(blocks_of(weight)).view(weight.shape)
    return values.mul_(weight.parts["scale"]) if weight.settings["type"] == "NVFP4" else values


def _scales(weight: Packed) -> list[Tensor]:
    kind, blocks = TYPES[weight.settings["type"]], blocks_of(weight)
    return [half_at(blocks, offset) for offset in kind.scale_offsets] + (
        [kind.other_scale(blocks)] if kind.other_scale else []
    )


GGUF = register_layout(Layout("gguf", _decode, by_row=True, byte_scales=_scales, label="GGUF {type}"))
