"""Tiling, loads and stores for the Triton decoders of layouts that store each row separately."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import RUNS, count, run_length

_RUNS_PER_ROW = tl.constexpr(32)
"""A warp's runs lie side by side in one row."""
_ROWS_PER_TILE = tl.constexpr(RUNS.value // _RUNS_PER_ROW.value)


def instances(output: Tensor) -> int:
    rows, columns = output.shape
    return count(rows, _ROWS_PER_TILE.value) * count(columns, _RUNS_PER_ROW.value * run_length(output))


@triton.jit
def locate(columns: tl.tensor, RUN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the row of each of this instance's runs, and the run's index within that row. Both are [RUNS, 1]."""
    tiles = (columns + _RUNS_PER_ROW * RUN - 1) // (_RUNS_PER_ROW * RUN)
    run = tl.arange(0, RUNS)[:, None]
    return tl.program_id(0) // tiles * _ROWS_PER_TILE + run // _RUNS_PER_ROW, tl.program_id(
        0
    ) % tiles * _RUNS_PER_ROW + run % _RUNS_PER_ROW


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
    """Load unsigned codes of 8 bits, or of 4 bits with the low nibble first, as int32 [RUNS, RUN]."""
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
