"""GGUF's blocks. Each function takes uint8 [blocks, bytes] and gives float32 [blocks, values]."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..packed import Packed
from .base import Layout, register_layout
from .codes import table_for

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_SPREAD_BITS = tuple(sum((byte >> bit & 1) << 8 * bit for bit in range(8)) for byte in range(256))


def half_at(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def fields(data: Tensor, run: int, bits: int) -> Tensor:
    """Each run of bytes holds its first `run` values in its lowest bits, the next `run` above them, and so on."""
    if run == bits == 1:  # One gather of eight bytes, in place of eight passes over runs of one.
        table = table_for(data, _SPREAD_BITS, torch.int64)
        return table.index_select(0, data.flatten().int()).view(torch.uint8).view(len(data), -1)
    runs = data.contiguous().unflatten(1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=2).flatten(1)


def _scaled(codes: Tensor, scales: Tensor, minima: Tensor | None = None) -> Tensor:
    values = codes.float().unflatten(1, (scales.shape[1], -1)).mul_(scales.unsqueeze(-1))
    return (values if minima is None else values.add_(minima.unsqueeze(-1))).flatten(1)


def _offset(codes: Tensor, offset: int) -> Tensor:
    return codes.view(torch.int8) - offset


def _levels(codes: Tensor) -> Tensor:
    table = table_for(codes, _IQ4_LEVELS)
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def _five_bits(data: Tensor) -> Tensor:
    """Four bytes of fifth bits, then 16 of low halves."""
    return fields(data[:, 4:], 16, 4) | fields(data[:, :4], 1, 1) << 4


def _q2_k(b: Tensor) -> Tensor:
    return _scaled(fields(b[:, 16:80], 32, 2), half_at(b, 80) * (b[:, :16] & 15), -half_at(b, 82) * (b[:, :16] >> 4))


def _q3_k(b: Tensor) -> Tensor:
    scales = _offset(fields(b[:, 96:104], 8, 4) | fields(b[:, 104:108], 4, 2) << 4, 32)
    return _scaled(_offset(fields(b[:, 32:96], 32, 2) | fields(b[:, :32], 32, 1) << 2, 4), half_at(b, 108) * scales)


def _with_six_bit_scales(codes: Tensor, b: Tensor) -> Tensor:
    """Twelve bytes hold eight scales and eight minima. The last four of each borrow the first four's top bits."""
    first, second, rest = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    scales = torch.cat((first & 63, rest & 15 | first >> 6 << 4), dim=1)
    minima = torch.cat((second & 63, rest >> 4 | second >> 6 << 4), dim=1)
    return _scaled(codes, half_at(b, 0) * scales, -half_at(b, 2) * minima)


def _q5_k(b: Tensor) -> Tensor:
    return _with_six_bit_scales(fields(b[:, 48:], 32, 4) | fields(b[:, 16:48], 32, 1) << 4, b)


def _q6_k(b: Tensor) -> Tensor:
    codes = _offset(fields(b[:, :128], 64, 4) | fields(b[:, 128:192], 32, 2) << 4, 32)
    return _scaled(codes, half_at(b, 208) * b[:, 192:208].view(torch.int8))


def _iq4_xs(b: Tensor) -> Tensor:
    scales = _offset(fields(b[:, 4:8], 1, 4) | fields(b[:, 2:4], 1, 2) << 4, 32)
    return _scaled(_levels(fields(b[:, 8:], 16, 4)), half_at(b, 0) * scales)


@dataclass(frozen=True)
class BlockType:
    values: int
    size: int
    halves: tuple[int, ...]
    """The offsets of the float16 scales."""
    decode: Callable[[Tensor], Tensor]


TYPES = {
    "Q8_0": BlockType(32, 34, (0,), lambda b: _scaled(b[:, 2:].view(torch.int8), half_at(b, 0))),
    "Q4_0": BlockType(32, 18, (0,), lambda b: _scaled(_offset(fields(b[:, 2:], 16, 4), 8), half_at(b, 0))),
    "Q4_1": BlockType(32, 20, (0, 2), lambda b: _scaled(fields(b[:, 4:], 16, 4), half_at(b, 0), half_at(b, 2))),
    "Q5_0": BlockType(32, 22, (0,), lambda b: _scaled(_offset(_five_bits(b[:, 2:]), 16), half_at(b, 0))),
    "Q5_1": BlockType(32, 24, (0, 2), lambda b: _scaled(_five_bits(b[:, 4:]), half_at(b, 0), half_at(b, 2))),
    "Q2_K": BlockType(256, 84, (80, 82), _q2_k),
    "Q3_K": BlockType(256, 110, (108,), _q3_k),
    "Q4_K": BlockType(256, 144, (0, 2), lambda b: _with_six_bit_scales(fields(b[:, 16:], 32, 4), b)),
    "Q5_K": BlockType(256, 176, (0, 2), _q5_k),
    "Q6_K": BlockType(256, 210, (208,), _q6_k),
    "IQ4_NL": BlockType(32, 18, (0,), lambda b: _scaled(_levels(fields(b[:, 2:], 16, 4)), half_at(b, 0))),
    "IQ4_XS": BlockType(256, 136, (0,), _iq4_xs),
}


def blocks_of(weight: Packed) -> Tensor:
    """The codes are [O, bytes], or [1, bytes] when blocks run across rows."""
    return weight.codes.reshape(-1, TYPES[weight.settings["type"]].size)


def _decode(weight: Packed) -> Tensor:
    return TYPES[weight.settings["type"]].decode(blocks_of(weight)).view(weight.shape)


def _scales(weight: Packed) -> list[Tensor]:
    return [half_at(blocks_of(weight), offset) for offset in TYPES[weight.settings["type"]].halves]


GGUF = register_layout(Layout("gguf", _decode, by_row=True, byte_scales=_scales, label="GGUF {type}"))
