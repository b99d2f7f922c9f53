"""GPTQ (Frantar et al., 2023, in the LDL form of Chee et al., 2023, "QuIP").

Columns are rounded one at a time. Inputs are correlated, so the columns that are still free can take up most of the
error that a rounded one makes in the layer's output. The columns with the largest inputs go first.

The covariance is block diagonal. Its blocks do not affect each other, so they are solved side by side: tensors here
are [block, column in the block, row of the weight].

A GPU spends its time here on launching operations, not on running them. So a column takes only a rounding and one
update of the columns after it, and all else is done once for a run of columns.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import Wording
from ..layouts.rotation import rotate
from ..support.cancel import check_cancel
from ..support.precision import without_tf32
from .grids import Grid, Rounded
from .scale_search import best_qparams, search, search_qparams

EVERY_INPUT = 1 << 40
"""The number of samples of a Hessian that covers every input that its layer can get, and so is not shrunk."""
_DAMPING = 0.01
_MORE_DAMPING = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
"""Shares of the diagonal that are added in turn while the factorisation fails, as rounding errors can make it."""
_COLUMNS = 32
"""Columns between two matrix products, and the longest group for which every candidate scale is tried with feedback."""
_HUGE_TOKEN = 2
"""In an estimate of the error, no token counts for more than this many times the median power."""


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


def _shrinkage(inputs: Hessian) -> float:
    return min(0.5, 0.3 * math.sqrt(inputs.side / inputs.samples))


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
    shrinkage = _shrinkage(inputs)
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
    shares = iter(_MORE_DAMPING)
    while failed.any():
        if (share := next(shares, None)) is None:
            raise UnusableStatistics(Rounding.SINGULAR)
        ordered.diagonal(dim1=1, dim2=2)[failed != 0] *= 1 + share
        torch.linalg.cholesky_ex(ordered, out=(root, failed))
    root = root.flip(1, 2)
    pivots = root.diagonal(dim1=1, dim2=2)
    return (root / pivots[:, None]).transpose(1, 2).contiguous(), pivots.square()


@without_tf32()
def share_left(inputs: Hessian, rotation: int, device: torch.device, tokens: Tensor | None = None) -> float:
    """The share of white rounding noise that GPTQ cannot take up, and that so reaches the layer's output.

    The Hessian alone gives the mean over its tokens, weighted by their power. A few huge tokens can decide that mean,
    and GPTQ fits those almost exactly. So with `tokens`, a sample of the inputs, the share is that of a typical one.
    """
    covariance = _rotated(inputs, device, rotation)
    order = _order(covariance.diagonal(dim1=1, dim2=2), 1)
    feedback, costs = _factors(covariance, order)
    del covariance
    if tokens is None or not tokens.any():
        return costs.mean().item()
    unit = inputs.copy_on(device).diagonal(dim1=1, dim2=2).mean().sqrt()
    x = rotate(tokens[tokens.any(1)].to(device, torch.float32) / unit, rotation)
    x = x.t().unflatten(0, order.shape).take_along_dim(order[..., None], 1)
    errors = torch.linalg.solve_triangular(feedback.mT, x, upper=True, unitriangular=True).square()
    # These tokens are in the Hessian. A token's leverage tells how much larger its error would be if it were not.
    leverage = (1 - _shrinkage(inputs)) * (errors / costs[..., None]).sum(1)
    power = x.square().sum((0, 1))
    shares = (errors.sum(1) / (1 - leverage).clamp(min=_DAMPING)).sum(0) / power
    weights = power.clamp(max=_HUGE_TOKEN * power.median())
    return ((shares.clamp(max=1) * weights).nansum() / weights.sum()).item()


def _round_columns(
    grid: Grid, weights: Tensor, targets: Tensor, feedback: Tensor, costs: Tensor, qparams: Tensor
) -> tuple[Tensor, Tensor]:
    """Round a run of columns under each candidate. Gives the rounded weights and qparams of the best for each row.

    `qparams` is [1 or 2, block, column or 1, candidate, row]. `feedback` has zeros on its diagonal.
    """
    # A column's error is its weight less its rounded value. The weights' share of all corrections is known already.
    targets = torch.baddbmm(targets, feedback, weights)[:, :, None]
    if len(qparams) > 1:
        offsets = qparams[1].expand(*weights.shape[:2], -1, -1)
        targets = targets - offsets - (feedback @ offsets.flatten(2)).view(offsets.shape)
    columns, nearest = grid.columns(targets, qparams[0]), []
    for index, shares in enumerate(feedback[..., None].split(1, dim=2)):
        nearest.append(columns.nearest(index))
        if (later := index + 1) < weights.shape[1]:
            columns.values[:, later:].addcmul_(shares[:, later:], nearest[-1], value=-1)
    rounded = torch.cat(nearest, dim=1)
    if qparams.shape[3] == 1:
        rounded *= columns.unit
    else:
        squares = columns.values.sub_(rounded).mul_(columns.unit).square_()
        losses = (costs[:, None] @ squares.flatten(2)).view_as(rounded[:, :1])
        best = losses.min(2, keepdim=True).indices
        rounded = rounded.mul_(columns.unit).gather(2, best.expand(*weights.shape[:2], -1, -1))
        qparams = qparams.gather(3, best.expand(len(qparams), -1, -1, -1, -1))
    if len(qparams) > 1:
        rounded += qparams[1]
    return rounded[:, :, 0], qparams[:, :, :, 0]


def _candidates(grid: Grid, targets: Tensor, costs: Tensor) -> Tensor:
    """Qparams [1 or 2, block, candidate, row] for one group of columns, as the earlier ones have left it."""
    groups = targets.transpose(0, 1)
    qparams = (
        grid.candidates(groups)
        if grid.group_size <= _COLUMNS
        else best_qparams(grid, groups, costs.t()[..., None])[:, None]
    )
    return qparams.transpose(1, 2).contiguous()


def _given(grid: Grid, qparams: Tensor, indices: Tensor, shape: torch.Size) -> Tensor:
    """Qparams [1 or 2, block, column or 1, row] for the columns [block, column] of a matrix of this shape."""
    rows, columns = shape
    if grid.group_size == columns:
        return qparams[:, None, None].expand(-1, len(indices), -1, -1)
    row_starts = torch.arange(0, rows * columns, columns, device=indices.device)
    return qparams[:, (indices[..., None] + row_starts) // grid.group_size]


@without_tf32()
def gptq(inputs: Hessian, weight: Tensor, grid: Grid, rotation: int = 0, qparams: Tensor | None = None) -> Rounded:
    """With `inputs` bound, the `Solver` that minimises the error of the layer's output."""
    columns, device = weight.shape[1], weight.device
    weight = rotate(weight.float(), rotation)
    if qparams is None and (grid.group_size == columns or columns % grid.group_size):
        qparams = search_qparams(weight, grid)
    together, run = (grid.group_size, grid.group_size) if qparams is None else (1, _COLUMNS)
    covariance = _rotated(inputs, device, rotation, together)
    order = _order(covariance.diagonal(dim1=1, dim2=2), together)
    feedback, costs = _factors(covariance, order)
    del covariance
    feedback.diagonal(dim1=1, dim2=2).zero_()
    order += torch.arange(0, columns, order.shape[1], device=device)[:, None]

    weights, chosen = weight.t().contiguous()[order], []
    errors = torch.empty_like(weights)
    for start in range(0, order.shape[1], run):
        check_cancel()
        here = slice(start, start + run)
        targets = torch.baddbmm(weights[:, here], feedback[:, here, :start], errors[:, :start])
        if qparams is None:
            tried = _candidates(grid, targets, costs[:, here])[:, :, None]
        else:
            tried = _given(grid, qparams, order[:, here], weight.shape).unsqueeze(3)
        rounded, best = _round_columns(grid, weights[:, here], targets, feedback[:, here, here], costs[:, here], tried)
        torch.sub(weights[:, here], rounded, out=errors[:, here])
        if qparams is None:
            chosen.append(best)
    if qparams is None:
        by_group = torch.cat(chosen, dim=2).flatten(1, 2)[:, order[:, ::run].flatten().argsort()]
        qparams = by_group.transpose(1, 2).flatten(1)
    rounded = weights.sub_(errors).flatten(0, 1)[order.flatten().argsort()]
    del weight, weights, errors
    return search(rounded.t().contiguous(), grid, qparams=qparams)
