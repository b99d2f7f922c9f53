"""Round to unevenly spaced values in one launch, by a table that holds the nearest value for each small cell."""

from collections.abc import Callable

import torch
from torch import Tensor


def cell_centres(count: int, device: torch.device) -> Tensor:
    """The middles of `count` equal cells that span -1 to 1."""
    return torch.arange(1 - count, count, 2, dtype=torch.float32, device=device) / count


def nearest_by_table(table: Tensor, points: Tensor) -> Callable[[int], Tensor]:
    """A function from a column's index to its entries [block, 1, candidate, row] of the table [lines, cells].

    `points` is [2, block, column, candidate, row]: first the place along a line and then the line, both from -1 to 1.
    It is read at each call. `grid_sample` does in one launch what would take a clamp, a cast and a look-up.
    """
    image, columns = table.expand(points.shape[1], 1, -1, -1), points.permute(2, 1, 3, 4, 0).unbind()
    # Apple's GPU cannot clamp at the border. The tables reach so far beyond their last level that mirroring is as good.
    return lambda column: torch.nn.functional.grid_sample(image, columns[column], "nearest", "reflection", False)
