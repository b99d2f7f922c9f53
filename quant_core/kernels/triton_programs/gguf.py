"""The Triton decoder for GGUF blocks. Blocks may span rows, so the matrix is written as one flat array.

A run is the consecutive values that one thread writes. In each function, `b` points at each run's block and `i` is the
index of the run's first value in that block; both are [RUNS, 1]. `lane` [1, RUN] counts the values of a run.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...layouts.gguf import TYPES
from ...packed import Packed
from .launch import RUNS, Launch, checked_bytes, count, run_length


@triton.jit
def _byte(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int32)


@triton.jit
def _signed(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int8, bitcast=True).to(tl.int32)


@triton.jit
def _half(at: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    """Load a float16. Unless its address is even, load it as two bytes, since a GPU faults on a misaligned load."""
    if EVEN:
        value = tl.load(at.to(tl.pointer_type(tl.float16)))
    else:
        value = (_byte(at) | _byte(at + 1) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    return value.to(tl.float32)


@triton.jit
def _field(data: tl.tensor, i: tl.tensor, lane: tl.tensor, SPAN: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Load bit field `i + lane`. Each SPAN bytes hold SPAN fields in their lowest bits, the next SPAN above, etc."""
    PER_BYTE: tl.constexpr = 8 // BITS
    byte = _byte(data + (i // (SPAN * PER_BYTE) * SPAN + i % SPAN) + lane)
    return byte >> (i // SPAN % PER_BYTE * BITS) & ((1 << BITS) - 1)


@triton.jit
def _five_bits(data: tl.tensor, i: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Unpack 5-bit codes, stored as 4 bytes of fifth bits and then 16 bytes of low nibbles."""
    return _field(data + 4, i, lane, 16, 4) | (_byte(data + i // 8) >> i % 8 << 4 >> lane & 16)


@triton.jit
def _level(codes: tl.tensor) -> tl.tensor:
    """Look up IQ4's 16 levels, held as signed bytes in four constants. A table would need a copy to the device."""
    low = tl.where((codes & 4) == 0, -0x7E675241, -0x3022150A)
    high = tl.where((codes & 4) == 0, 0x010D1926, 0x35455971)
    return tl.where((codes & 8) == 0, low, high) << (codes & 3) * 8 >> 24


@triton.jit
def _with_six_bit_scales(codes: tl.tensor, b: tl.tensor, i: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    """Apply the eight 6-bit scales and eight 6-bit minima that Q4_K and Q5_K pack into 12 bytes.

    The last four of each keep their two high bits in the top bits of the first four's bytes.
    """
    at = b + i // 32 % 4
    first, second, rest = _byte(at + 4), _byte(at + 8), _byte(at + 12)
    scale = tl.where(i < 128, first & 63, rest & 15 | first >> 6 << 4)
    minimum = tl.where(i < 128, second & 63, rest >> 4 | second >> 6 << 4)
    return _half(b, EVEN) * scale * codes - _half(b + 2, EVEN) * minimum


@triton.jit
def _values(b: tl.tensor, i: tl.tensor, lane: tl.tensor, TYPE: tl.constexpr, EVEN: tl.constexpr) -> tl.tensor:
    """Decode the runs. Each product before an addition is exact in float32, so a fused multiply-add changes nothing."""
    if TYPE == "Q8_0":
        values = _half(b, EVEN) * _signed(b + 2 + i + lane)
    elif TYPE == "Q4_0":
        values = _half(b, EVEN) * (_field(b + 2, i, lane, 16, 4) - 8)
    elif TYPE == "Q4_1":
        values = _half(b, EVEN) * _field(b + 4, i, lane, 16, 4) + _half(b + 2, EVEN)
    elif TYPE == "Q5_0":
        values = _half(b, EVEN) * (_five_bits(b + 2, i, lane) - 16)
    elif TYPE == "Q5_1":
        values = _half(b, EVEN) * _five_bits(b + 4, i, lane) + _half(b + 2, EVEN)
    elif TYPE == "Q2_K":
        both = _byte(b + i // 16)
        values = _half(b + 80, EVEN) * (both & 15) * _field(b + 16, i, lane, 32, 2) - _half(b + 82, EVEN) * (both >> 4)
    elif TYPE == "Q3_K":
        scale = _field(b + 96, i // 16, 0, 8, 4) | _field(b + 104, i // 16, 0, 4, 2) << 4
        codes = _field(b + 32, i, lane, 32, 2) | _field(b, i, lane, 32, 1) << 2
        values = _half(b + 108, EVEN) * (scale - 32) * (codes - 4)
    elif TYPE == "Q4_K":
        values = _with_six_bit_scales(_field(b + 16, i, lane, 32, 4), b, i, EVEN)
    elif TYPE == "Q5_K":
        values = _with_six_bit_scales(_field(b + 48, i, lane, 32, 4) | _field(b + 16, i, lane, 32, 1) << 4, b, i, EVEN)
    elif TYPE == "Q6_K":
        codes = _field(b, i, lane, 64, 4) | _field(b + 128, i, lane, 32, 2) << 4
        values = _half(b + 208, EVEN) * _signed(b + 192 + i // 16) * (codes - 32)
    elif TYPE == "IQ4_NL":
        values = _half(b, EVEN) * _level(_field(b + 2, i, lane, 16, 4))
    else:
        tl.static_assert(TYPE == "IQ4_XS", "this GGUF type has no Triton decoder")
        scale = _field(b + 4, i // 32, 0, 1, 4) | _field(b + 2, i // 32, 0, 1, 2) << 4
        values = _half(b, EVEN) * (scale - 32) * _level(_field(b + 8, i, lane, 16, 4))
    return values


@triton.jit
def decode_gguf(
    output: tl.tensor,
    data: tl.tensor,
    blocks: tl.tensor,
    TYPE: tl.constexpr,
    VALUES: tl.constexpr,
    SIZE: tl.constexpr,
    EVEN: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """A block has VALUES values in SIZE bytes. EVEN says whether `data` starts at an even address."""
    BLOCKS: tl.constexpr = RUNS * RUN // VALUES
    start = tl.program_id(0).to(tl.int64) * BLOCKS
    left = tl.minimum(blocks - start, BLOCKS).to(tl.int32)
    run, lane = tl.arange(0, RUNS)[:, None], tl.arange(0, RUN)[None, :]
    block, i = run // (VALUES // RUN), run % (VALUES // RUN) * RUN
    # Runs past the end read the last block again, so no load needs a mask.
    values = _values(data + start * SIZE + tl.minimum(block, left - 1) * SIZE, i, lane, TYPE, EVEN)
    tl.store(output + start * VALUES + run * RUN + lane, values, block < left)


def plan(weight: Packed, output: Tensor) -> Launch:
    kind, run = weight.settings["type"], run_length(output)
    values, size = TYPES[kind].values, TYPES[kind].size
    blocks = output.numel() // values
    data = checked_bytes(weight.codes.reshape(-1), blocks * size)
    arguments = output, data, blocks, kind, values, size, data.data_ptr() % 2 == 0, run
    return Launch(decode_gguf, count(output.numel(), RUNS.value * run), arguments)
