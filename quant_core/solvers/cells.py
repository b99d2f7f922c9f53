"""Round-to-nearest onto unevenly spaced levels in one kernel launch, by a table of the nearest level per cell."""

from collections.abc import Callable

import torch
from torch import Tensor


def cell_centres(count: int, device: torch.device) -> Tensor:
    """Return the centres of `count` equal cells that span -1 to 1."""
    return torch.arange(1 - count, count, 2, dtype=torch.float32, device=device) / count


def nearest_by_table(table: Tensor, points: Tensor) -> Callable[[int], Tensor]:
    """Return a function that looks up one column of `points` in the table [lines, cells].

    `points` is [2, block, column, candidate, row]. It holds the position along a line of the table and then the line,
    both from -1 to 1, and is read anew at each call. The function takes a column's index and returns [block, 1,
    candidate, row]. `grid_sample` does in one launch what would otherwise take a clamp, a cast and a look-up.
    """
    image, columns = table.expand(points.shape[1], 1, -1, -1), points.permute(2, 1, 3, 4, 0).unbind()
    # Apple's GPU lacks border padding. The tables extend so far past their last level that reflection is as good.
    return lambda column: torch.nn.functional.grid_sample(image, columns[column], "nearest", "reflection", False)
