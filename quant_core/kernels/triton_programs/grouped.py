"""The Triton decoder for 4-bit and 8-bit integers with a scale, and optionally a zero point, for each block."""

import triton
import triton.language as tl
from torch import Tensor

from ...layouts.codes import round_up
from ...packed import Packed
from .launch import Launch, checked, checked_bytes, count, run_length
from .rows import instances, load_codes, locate, store


@triton.jit
def decode_grouped(
    output: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_bytes: tl.tensor,
    groups: tl.tensor,
    BITS: tl.constexpr,
    TWOS_COMPLEMENT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """`zeros` and `order` (g_idx) may be None. A HEIGHT or WIDTH of 0 means that a block spans the matrix."""
    row, place = locate(columns, RUN)
    column = place * RUN + tl.arange(0, RUN)[None, :]
    values = load_codes(codes, row, place, rows, row_bytes, BITS, RUN)
    MIDDLE: tl.constexpr = 1 << (BITS - 1)
    if TWOS_COMPLEMENT:
        values ^= MIDDLE

    if order is not None:
        group = tl.load(order + column, column < columns, other=0)
    elif WIDTH == 0:
        group = tl.zeros_like(place)
    elif WIDTH % RUN == 0:
        group = tl.minimum(place // (WIDTH // RUN), groups - 1)
    else:
        group = tl.minimum(column // WIDTH, groups - 1)
    if HEIGHT != 0:
        group += (tl.minimum(row, rows - 1) // HEIGHT).to(tl.int64) * groups

    if zeros is not None:
        values -= tl.load(zeros + group).to(tl.int32) + MIDDLE
    else:
        values -= MIDDLE
    store(output, values.to(tl.float32) * tl.load(scales + group).to(tl.float32), row, column, rows, columns)


def _plan(weight: Packed, output: Tensor, row_bytes: int, bits: int, signed: bool, height: int, width: int) -> Launch:
    (rows, columns), parts = weight.shape, weight.parts
    blocks = count(rows, height), count(columns, width)
    tensors = (
        checked_bytes(weight.codes, rows, row_bytes),
        checked(parts["scale"], *blocks),
        checked(parts["zero"], *blocks) if "zero" in parts else None,
        checked(parts["g_idx"], columns) if "g_idx" in parts else None,
    )
    # A constant block size makes the divisions cheap. One that spans the layer is passed as 0, to avoid recompiling.
    sides = height if height < rows else 0, width if width < columns and "g_idx" not in parts else 0
    sizes = rows, columns, row_bytes, blocks[1]
    return Launch(
        decode_grouped, instances(output), (output, *tensors, *sizes, bits, signed, *sides, run_length(output))
    )


def plan_affine(weight: Packed, output: Tensor) -> Launch:
    """Plan for codes that are offset by half their range, in rows padded to whole 32-bit words."""
    bits, (height, width) = weight.settings["bits"], weight.settings["block"]
    return _plan(weight, output, round_up(weight.shape[1] * bits, 32) // 8, bits, False, height, width)


def plan_int4(weight: Packed, output: Tensor) -> Launch:
    """Plan for two's complement codes, in rows without padding."""
    columns = weight.shape[1]
    return _plan(weight, output, count(columns, 2), 4, True, 1, columns // weight.parts["scale"].shape[1])
