"""Scale search: try several scales for each group of weights, and keep the one that rounds it best. Needs no data."""

from typing import Protocol

import torch
from torch import Tensor

from ..layouts.rotation import rotate
from ..support.cancel import check_cancel
from .grids import Grid, Rounded


class Solver(Protocol):
    def __call__(self, weight: Tensor, grid: Grid, rotation: int = 0, frames: Tensor | None = None) -> Rounded:
        """Put a matrix on the grid, after rotating groups of `rotation` columns. Any `frames` given are kept."""


def piece_size(tensor: Tensor) -> int:
    """On a CPU this many values stay in cache through all passes; on a GPU they bound the memory."""
    return 1 << 17 if tensor.is_cpu else 1 << 24


def best_frames(grid: Grid, groups: Tensor, importance: Tensor | None = None) -> Tensor:
    """A frame for each of the groups [group, ...]. `importance` weighs the squared errors."""
    frames = grid.candidates(groups)
    losses = []
    for some in frames.split(max(1, piece_size(groups) // groups.numel()), dim=1):
        errors = grid.rounded(groups[:, None], some).sub_(groups[:, None]).square_()
        losses.append((errors if importance is None else errors.mul_(importance[:, None])).sum(0))
    return frames.take_along_dim(torch.cat(losses).min(0, keepdim=True).indices[None], 1)[:, 0]


def as_groups(weight: Tensor, group: int) -> Tensor:
    """[groups, group] over the flattened matrix. Zeros fill the last one."""
    flat = weight.reshape(-1)
    return (torch.nn.functional.pad(flat, (0, -len(flat) % group)) if len(flat) % group else flat).view(-1, group)


def search_frames(weight: Tensor, grid: Grid) -> Tensor:
    frames = []
    for piece in as_groups(weight, grid.group).split(max(1, piece_size(weight) // grid.group)):
        check_cancel()
        # Sums over a short group are far faster across rows than along them.
        frames.append(best_frames(grid, piece.float().t().contiguous() if grid.group <= 256 else piece.float().t()))
    return torch.cat(frames, dim=1)


def search(weight: Tensor, grid: Grid, rotation: int = 0, frames: Tensor | None = None) -> Rounded:
    """The `Solver` that rounds each weight to its nearest level."""
    weight = rotate(weight.float(), rotation) if rotation else weight
    frames = search_frames(weight, grid) if frames is None else frames
    groups, step = as_groups(weight, grid.group), max(1, piece_size(weight) // grid.group)
    levels = torch.empty_like(groups, dtype=torch.float32)
    for piece, frame, target in zip(groups.split(step), frames.split(step, dim=1), levels.split(step), strict=True):
        target.copy_(grid.levels(piece.float(), frame.unsqueeze(-1)))
    return Rounded(levels.flatten()[: weight.numel()].view(weight.shape), frames)
