"""E2M1 codes with a power of two for every 32 of them."""

import triton
import triton.language as tl
from torch import Tensor

from ...packed import Packed
from .launch import Launch, checked_bytes, count, run_length
from .rows import instances, load_codes, locate, store


@triton.jit
def _e2m1(codes: tl.tensor) -> tl.tensor:
    """As a float16's sign, lowest two exponent bits and top mantissa bit, a code reads as 2^-14 of its value."""
    bits = (codes << 12 | codes << 9) & 0x8E00
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def _e8m0(byte: tl.tensor) -> tl.tensor:
    """The byte is a float32's exponent. The top mantissa bit makes 2^-127 of 0, and NaN of 255."""
    return (byte << 23 | tl.where((byte == 0) | (byte == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)


@triton.jit
def decode_mxfp4(
    output: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    """Rows are padded to whole groups."""
    row, place = locate(columns, RUN)
    groups, group = (columns + 31) // 32, place // (32 // RUN)
    values = _e2m1(load_codes(codes, row, place, rows, groups * 16, 4, RUN))
    scale = _e8m0(tl.load(scales + row.to(tl.int64) * groups + group, (row < rows) & (group < groups)).to(tl.int32))
    store(output, values * scale, row, place * RUN + tl.arange(0, RUN)[None, :], rows, columns)


def plan(weight: Packed, output: Tensor) -> Launch:
    rows, columns = weight.shape
    groups = count(columns, 32)
    tensors = checked_bytes(weight.codes, rows, groups * 16), checked_bytes(weight.parts["block_scale"], rows, groups)
    return Launch(decode_mxfp4, instances(output), (output, *tensors, rows, columns, run_length(output)))
