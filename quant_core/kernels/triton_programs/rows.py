"""Tiles for the layouts that store each row by itself."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import RUNS, count, run_length

_ACROSS = tl.constexpr(32)
"""A warp's runs lie side by side in one row."""
_DOWN = tl.constexpr(RUNS.value // _ACROSS.value)


def instances(output: Tensor) -> int:
    rows, columns = output.shape
    return count(rows, _DOWN.value) * count(columns, _ACROSS.value * run_length(output))


@triton.jit
def locate(columns: tl.tensor, RUN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row of each of this instance's runs, and its place among the runs of that row. Both are [RUNS, 1]."""
    tiles = (columns + _ACROSS * RUN - 1) // (_ACROSS * RUN)
    run = tl.arange(0, RUNS)[:, None]
    return tl.program_id(0) // tiles * _DOWN + run // _ACROSS, tl.program_id(0) % tiles * _ACROSS + run % _ACROSS


@triton.jit
def load_codes(
    codes: tl.tensor,
    row: tl.tensor,
    place: tl.tensor,
    rows: tl.tensor,
    row_bytes: tl.tensor,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Unsigned fields of 8 bits, or of 4 with the low half first, as int32 [RUNS, RUN]."""
    BYTES: tl.constexpr = RUN * BITS // 8
    byte = place * BYTES + tl.arange(0, BYTES)[None, :]
    data = tl.load(codes + row.to(tl.int64) * row_bytes + byte, (row < rows) & (byte < row_bytes)).to(tl.int32)
    if BITS == 4:
        data = tl.reshape(tl.join(data & 15, data >> 4), (RUNS, RUN))
    return data


@triton.jit
def store(
    output: tl.tensor, values: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> None:
    tl.store(output + row.to(tl.int64) * columns + column, values, (row < rows) & (column < columns))
