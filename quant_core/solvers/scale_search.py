"""Scale search: try several scales for each group of weights, and keep the one that rounds it best. Needs no data."""

from typing import Protocol

import torch
from torch import Tensor

from ..layouts.rotation import rotate
from ..support.cancel import check_cancel
from .grids import Grid, Rounded


class Solver(Protocol):
    def __call__(self, weight: Tensor, grid: Grid, rotation: int = 0, qparams: Tensor | None = None) -> Rounded:
        """Put a matrix on the grid, after rotating groups of `rotation` columns. Any `qparams` given are kept."""


def piece_size(tensor: Tensor) -> int:
    """On a CPU this many values stay in cache through all passes; on a GPU they bound the memory."""
    return 1 << 17 if tensor.is_cpu else 1 << 24


def best_qparams(grid: Grid, groups: Tensor, importance: Tensor | None = None) -> Tensor:
    """The best candidate for each of the groups [group, ...]. `importance` weighs the squared errors."""
    qparams = grid.candidates(groups)
    losses = []
    for some in qparams.split(max(1, piece_size(groups) // groups.numel()), dim=1):
        errors = grid.rounded(groups[:, None], some).sub_(groups[:, None]).square_()
        losses.append((errors if importance is None else errors.mul_(importance[:, None])).sum(0))
    return qparams.take_along_dim(torch.cat(losses).min(0, keepdim=True).indices[None], 1)[:, 0]


def as_groups(weight: Tensor, group_size: int) -> Tensor:
    """[groups, group] over the flattened matrix. Zeros fill the last one."""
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
    """The `Solver` that rounds each weight to its nearest level."""
    weight = rotate(weight.float(), rotation) if rotation else weight
    qparams = search_qparams(weight, grid) if qparams is None else qparams
    groups, step = as_groups(weight, grid.group_size), max(1, piece_size(weight) // grid.group_size)
    levels = torch.empty_like(groups, dtype=torch.float32)
    for piece, own, target in zip(groups.split(step), qparams.split(step, dim=1), levels.split(step), strict=True):
        target.copy_(grid.levels(piece.float(), own.unsqueeze(-1)))
    return Rounded(levels.flatten()[: weight.numel()].view(weight.shape), qparams)
