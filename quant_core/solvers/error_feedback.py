"""GPTQ (Frantar et al., 2023, in the LDL form of Chee et al., 2023, "QuIP").

Columns are rounded one at a time. Inputs are correlated, so the columns that are still free can take up most of the
error that a rounded one makes in the layer's output. The columns with the largest inputs go first.

The covariance is block diagonal. Its blocks do not affect each other, so they are solved side by side: tensors here
are [block, column in the block, row of the weight].
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import Wording
from ..layouts.rotation import rotate
from ..support.cancel import check_cancel
from .grids import Grid, Rounded
from .scale_search import best_qparams, search_qparams

_DAMPING = 0.01
_COLUMNS = 32
"""Columns between two matrix products, and the longest group for which every candidate scale is tried with feedback."""


@dataclass(frozen=True)
class Hessian:
    """The second moments of a layer's inputs: the Hessian of its squared output error, for each row of the weight."""

    covariance: Tensor
    """[blocks, width, width]: the diagonal blocks of the sum of `x.T @ x`, with the mean left in."""
    samples: int

    @property
    def stored(self) -> Tensor:
        """What takes the memory. Layers with the same input share it."""
        return self.covariance

    @property
    def side(self) -> int:
        return self.covariance.shape[1]

    def copy_on(self, device: torch.device) -> Tensor:
        return self.covariance.to(device, torch.float32, copy=True)


class Rounding(Wording):
    """What a method made of a layer's calibration."""

    CALIBRATED = "calibrated"
    NOT_CALIBRATED = "not calibrated: the method takes no calibration"
    NO_INPUT = "scale search only: the layer saw no input"
    SINGULAR = "scale search only: its statistics are singular"
    INPUTS_ALIKE = "scale search only: its statistics are singular, as all its inputs were alike"

    @property
    def heading(self) -> str:
        headings = {Rounding.CALIBRATED: "calibrated", Rounding.NOT_CALIBRATED: "not calibrated"}
        return headings.get(self, "scale search only")


class UnusableStatistics(Exception):
    """GPTQ cannot use a Hessian. The argument is the `Rounding` that says why."""


def regularized(inputs: Hessian, device: torch.device) -> Tensor:
    """Correlations from few samples are partly chance, and a solver that trusts them does worse on new inputs."""
    covariance = inputs.copy_on(device)
    power = covariance.diagonal(dim1=1, dim2=2).clone()
    if not inputs.samples:
        raise UnusableStatistics(Rounding.NO_INPUT)
    if not covariance.isfinite().all() or not power.mean() > 0:
        raise UnusableStatistics(Rounding.SINGULAR)
    covariance /= power.mean()
    power /= power.mean()
    size = power.sqrt()
    if covariance.shape[1] > 1 and (covariance.abs() >= 0.9999 * size[:, :, None] * size[:, None]).all():
        raise UnusableStatistics(Rounding.INPUTS_ALIKE)
    shrinkage = min(0.5, 0.3 * math.sqrt(covariance.shape[1] / inputs.samples))
    # A few inputs can hold most of the power. Measured by those, the damping would drown out all the others.
    typical = power.median().clamp(min=_DAMPING)
    damping = _DAMPING * (power * typical).sqrt().maximum(typical)
    covariance.mul_(1 - shrinkage).diagonal(dim1=1, dim2=2).add_(shrinkage * typical + damping)
    return covariance


def _widened(covariance: Tensor, multiple: int) -> Tensor:
    """Join neighbouring blocks until their width is a multiple."""
    joined = multiple // math.gcd(covariance.shape[1], multiple)
    return covariance if joined == 1 else torch.stack([torch.block_diag(*some) for some in covariance.split(joined)])


def _rotated(inputs: Hessian, device: torch.device, rotation: int, together: int = 1) -> Tensor:
    covariance = _widened(regularized(inputs, device), math.lcm(together, rotation or 1))
    return rotate(rotate(covariance, rotation).transpose(1, 2).contiguous(), rotation)


def _order(power: Tensor, group_size: int) -> Tensor:
    """For each block, its columns by falling power, with the columns of a group kept together."""
    power, inner = power.unflatten(1, (-1, group_size)).sort(dim=2, descending=True, stable=True)
    outer = power[:, :, 0].argsort(dim=1, descending=True, stable=True)[:, :, None]
    return (outer * group_size + inner.take_along_dim(outer, 1)).flatten(1)


def _factors(covariance: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """The Hessian's LDL factors: how much of column i's error column j corrects, at [j, i]; and each error's cost."""
    backwards = order.flip(1)
    ordered = torch.stack([block[index][:, index] for block, index in zip(covariance, backwards, strict=True)])
    root, failed = torch.linalg.cholesky_ex(ordered)
    if failed.any():
        raise UnusableStatistics(Rounding.SINGULAR)
    root = root.flip(1, 2)
    pivots = root.diagonal(dim1=1, dim2=2)
    return (root / pivots[:, None]).transpose(1, 2).contiguous(), pivots.square()


def share_left(inputs: Hessian, rotation: int, device: torch.device) -> float:
    """The share of white rounding noise that GPTQ cannot take up, and that so reaches the layer's output."""
    covariance = _rotated(inputs, device, rotation)
    return _factors(covariance, _order(covariance.diagonal(dim1=1, dim2=2), 1))[1].mean().item()


def _round_columns(
    grid: Grid, weights: Tensor, targets: Tensor, feedback: Tensor, costs: Tensor, qparams: Tensor
) -> Tensor:
    """Round some columns under each candidate, and give the index [block, 1, row] of the one with the least error.

    `qparams` is [1 or 2, block, column, candidate, row]. `targets` is overwritten with the rounded weights.
    """
    blocks, columns, candidates, rows = qparams.shape[1:]
    errors = weights.new_empty(blocks, columns, candidates, rows)
    rounded, loss = torch.empty_like(errors), weights.new_zeros(blocks, candidates, rows)
    for column in range(columns):
        taken_up = feedback[:, column, None, :column] @ errors[:, :column].flatten(2)
        target = taken_up.view_as(loss).add_(targets[:, column, None])
        rounded[:, column] = nearest = grid.rounded(target, qparams[:, :, column])
        torch.sub(weights[:, column, None], nearest, out=errors[:, column])
        if candidates > 1:
            loss.addcmul_(target.sub_(nearest).square_(), costs[:, column, None, None])
    best = loss.min(1, keepdim=True).indices
    targets.copy_(rounded.take_along_dim(best[:, None], 2)[:, :, 0])
    return best


def _candidates(grid: Grid, targets: Tensor, costs: Tensor) -> Tensor:
    """Qparams [1 or 2, block, candidate, row] for one group of columns, as the earlier ones have left it."""
    groups = targets.transpose(0, 1)
    qparams = (
        grid.candidates(groups)
        if grid.group_size <= _COLUMNS
        else best_qparams(grid, groups, costs.t()[..., None])[:, None]
    )
    return qparams.transpose(1, 2).contiguous()


def gptq(inputs: Hessian, weight: Tensor, grid: Grid, rotation: int = 0, qparams: Tensor | None = None) -> Rounded:
    """With `inputs` bound, the `Solver` that minimises the error of the layer's output."""
    (rows, columns), device = weight.shape, weight.device
    weight = rotate(weight.float(), rotation)
    if qparams is None and (grid.group_size == columns or columns % grid.group_size):
        qparams = search_qparams(weight, grid)
    choosing = qparams is None
    together, run = (grid.group_size, grid.group_size) if choosing else (1, _COLUMNS)
    covariance = _rotated(inputs, device, rotation, together)
    order = _order(covariance.diagonal(dim1=1, dim2=2), together)
    feedback, costs = _factors(covariance, order)
    del covariance
    order += torch.arange(0, columns, order.shape[1], device=device)[:, None]

    weights, row_starts = weight.t().contiguous()[order], torch.arange(rows, device=device) * columns
    errors, levels = torch.empty_like(weights), weight.new_empty(columns, rows)
    for start in range(0, order.shape[1], run):
        check_cancel()
        here = slice(start, start + run)
        targets = torch.baddbmm(weights[:, here], feedback[:, here, :start], errors[:, :start])
        groups = (order[:, here][:, : 1 if choosing else run, None] + row_starts) // grid.group_size
        if choosing:
            tried = _candidates(grid, targets, costs[:, here])[:, :, None]
            qparams = tried.new_empty(len(tried), weight.numel() // grid.group_size) if qparams is None else qparams
        else:
            assert qparams is not None
            tried = qparams[:, groups].unsqueeze(3)
        spread = tried.expand(-1, -1, targets.shape[1], -1, -1)
        best = _round_columns(grid, weights[:, here], targets, feedback[:, here, here], costs[:, here], spread)
        chosen = tried.take_along_dim(best[None, :, None], 3)[:, :, :, 0]
        if choosing:
            qparams[:, groups] = chosen
        torch.sub(weights[:, here], targets, out=errors[:, here])
        levels[order[:, here]] = grid.levels(targets, chosen)
    assert qparams is not None
    return Rounded(levels.t().contiguous(), qparams)
