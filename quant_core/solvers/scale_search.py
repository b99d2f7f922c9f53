"""Scale search: try several scales for each group, and keep the one with the least error. It needs no calibration."""

from typing import Protocol

import torch
from torch import Tensor

from ..layouts.rotation import rotate
from ..support.cancel import check_cancel
from .grids import Grid, Rounded


class Solver(Protocol):
    """An algorithm that chooses levels and scales on a grid: `search` here, or GPTQ."""

    def __call__(self, weight: Tensor, grid: Grid, rotation: int = 0, qparams: Tensor | None = None) -> Rounded:
        """Quantize a matrix onto the grid after a Hadamard rotation of size `rotation`.

        Given `qparams` are not changed.
        """


def piece_size(tensor: Tensor) -> int:
    """Return how many values to process at once, to stay in a CPU's cache or to limit the VRAM on a GPU."""
    return 1 << 17 if tensor.is_cpu else 1 << 24


def best_qparams(grid: Grid, groups: Tensor, importance: Tensor | None = None) -> Tensor:
    """Return the best candidate for each of the groups [group, ...]. `importance` weights the squared errors."""
    qparams = grid.candidates(groups)
    losses = []
    for batch in qparams.split(max(1, piece_size(groups) // groups.numel()), dim=1):
        errors = grid.rounded(groups[:, None], batch).sub_(groups[:, None]).square_()
        losses.append((errors if importance is None else errors.mul_(importance[:, None])).sum(0))
    return qparams.take_along_dim(torch.cat(losses).min(0, keepdim=True).indices[None], 1)[:, 0]


def as_groups(weight: Tensor, group_size: int) -> Tensor:
    """Reshape the flattened matrix to [groups, group size], padding the last group with zeros."""
    flat, missing = weight.reshape(-1), -weight.numel() % group_size
    return (torch.nn.functional.pad(flat, (0, missing)) if missing else flat).view(-1, group_size)


def search_qparams(weight: Tensor, grid: Grid) -> Tensor:
    qparams = []
    for piece in as_groups(weight, grid.group_size).split(max(1, piece_size(weight) // grid.group_size)):
        check_cancel()
        # Sums over a short group are far faster across rows than along them.
        qparams.append(
            best_qparams(grid, piece.float().t().contiguous() if grid.group_size <= 256 else piece.float().t())
        )
    return torch.cat(qparams, dim=1)


def search(weight: Tensor, grid: Grid, rotation: int = 0, qparams: Tensor | None = None) -> Rounded:
    """The round-to-nearest `Solver`, with scale search unless `qparams` are given."""
    weight = rotate(weight.float(), rotation) if rotation else weight
    qparams = search_qparams(weight, grid) if qparams is None else qparams
    groups, step = as_groups(weight, grid.group_size), max(1, piece_size(weight) // grid.group_size)
    levels = torch.empty_like(groups, dtype=torch.float32)
    for piece, piece_qparams, target in zip(
        groups.split(step), qparams.split(step, dim=1), levels.split(step), strict=True
    ):
        target.copy_(grid.levels(piece.float(), piece_qparams.unsqueeze(-1)))
    return Rounded(levels.flatten()[: weight.numel()].view(weight.shape), qparams)
