"""The Triton decoder for MXFP4: E2M1 codes with a power-of-two scale for each block of 32."""

import triton
import triton.language as tl
from torch import Tensor

from ...packed import Packed
from .launch import Launch, checked_bytes, count, run_length
from .rows import instances, load_codes, locate, store


@triton.jit
def _e2m1(codes: tl.tensor) -> tl.tensor:
    """Place the code's bits in a float16's sign, exponent and mantissa, which gives 2^-14 times its value."""
    bits = (codes << 12 | codes << 9) & 0x8E00
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def _e8m0(byte: tl.tensor) -> tl.tensor:
    """Use the byte as a float32's exponent. Setting the top mantissa bit turns 0 into 2^-127 and 255 into NaN."""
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
