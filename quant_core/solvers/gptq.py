"""GPTQ (Frantar et al., 2023, "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained Transformers").

Columns are quantized one at a time. Inputs are correlated, so the columns that are still free can correct most of the
error that a quantized one makes in the layer's output. This is the LDL form of the algorithm (Chee et al., 2023,
"QuIP"), with activation order and lazy batch updates.

The blocks of the Hessian are solved side by side, so tensors here are [block, column in the block, row of the weight].
A GPU spends its time here on launching operations, not on running them. So a column takes only one rounding and one
update of the columns after it, and everything else is done once for a batch of columns.
"""

import torch
from torch import Tensor

from ..layouts.rotation import rotate
from ..support.cancel import check_cancel
from ..support.precision import without_tf32
from .grids import Grid, Rounded
from .hessians import DAMPING, Hessian, activation_order, ldl_factors, rotated, shrinkage
from .row_feedback import stages_for
from .scale_search import best_qparams, search, search_qparams

_BATCH_COLUMNS = 32
"""The columns in one lazy batch update, and the largest group for which every scale is tried with error feedback."""
_HUGE_TOKEN = 2
"""In an estimate of the error, no token counts for more than this many times the median power."""


def _round_columns(
    grid: Grid, weights: Tensor, targets: Tensor, feedback: Tensor, costs: Tensor, qparams: Tensor
) -> tuple[Tensor, Tensor]:
    """Round a batch of columns under each candidate scale, and return each row's best values and qparams.

    `qparams` is [1 or 2, block, column or 1, candidate, row]. `feedback` has zeros on its diagonal.
    """
    # A column's error is its weight minus its rounded value. The first term is known, so it is fed forward at once.
    targets = torch.baddbmm(targets, feedback, weights)[:, :, None]
    if len(qparams) > 1:  # The grid has zero points.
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
        # Keep the candidate with the least output error, which is the sum of squared errors times their costs.
        squares = columns.values.sub_(rounded).mul_(columns.unit).square_()
        losses = (costs[:, None] @ squares.flatten(2)).view_as(rounded[:, :1])
        best = losses.min(2, keepdim=True).indices
        rounded = rounded.mul_(columns.unit).gather(2, best.expand(*weights.shape[:2], -1, -1))
        qparams = qparams.gather(3, best.expand(len(qparams), -1, -1, -1, -1))
    if len(qparams) > 1:
        rounded += qparams[1]
    return rounded[:, :, 0], qparams[:, :, :, 0]


def _candidates(grid: Grid, targets: Tensor, costs: Tensor) -> Tensor:
    """Return the qparams [1 or 2, block, candidate, row] to try for one group of columns."""
    groups = targets.transpose(0, 1)
    qparams = (
        grid.candidates(groups)
        if grid.group_size <= _BATCH_COLUMNS
        else best_qparams(grid, groups, costs.t()[..., None])[:, None]
    )
    return qparams.transpose(1, 2).contiguous()


def _given_qparams(grid: Grid, qparams: Tensor, columns: Tensor, rows: Tensor, width: int) -> Tensor:
    """Look up the qparams [1 or 2, block, column or 1, row] for the columns [block, column] of these rows."""
    if grid.group_size == width:
        return qparams[:, None, None, rows].expand(-1, len(columns), -1, -1)
    return qparams[:, (columns[..., None] + rows * width) // grid.group_size]


class _ColumnLoop:
    """GPTQ's loop over the columns of one weight. It can be run on any of that weight's rows."""

    def __init__(self, inputs: Hessian, weight: Tensor, grid: Grid, rotation: int, qparams: Tensor | None) -> None:
        """Without `qparams`, each group's are chosen when the loop reaches that group."""
        self._grid, self._qparams, device = grid, qparams, weight.device
        group_size, self._batch = (grid.group_size, grid.group_size) if qparams is None else (1, _BATCH_COLUMNS)
        # 1. Damp the Hessian, and rotate it as the weight has been rotated.
        covariance = rotated(inputs, device, rotation, group_size)
        # 2. Activation order: the columns with the largest inputs go first, while the most are left to correct them.
        order = activation_order(covariance, group_size)
        # 3. Factorize the Hessian, to learn how much of each column's error each later column should correct.
        self._feedback, self._costs = ldl_factors(covariance, order)
        self._feedback.diagonal(dim1=1, dim2=2).zero_()
        self._order = order + torch.arange(0, weight.shape[1], order.shape[1], device=device)[:, None]

    def run(self, values: Tensor, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """Quantize `values`, which stand for the weight's `rows`.

        Returns them dequantized, and the qparams [1 or 2, row, group] that were chosen, unless qparams were given.
        """
        grid, order, feedback, costs = self._grid, self._order, self._feedback, self._costs
        weights, chosen = values.t().contiguous()[order], []
        errors = torch.empty_like(weights)
        for start in range(0, order.shape[1], self._batch):
            check_cancel()
            here = slice(start, start + self._batch)
            # 4. Lazy batch update: apply the errors of all earlier batches to this one, in one multiplication.
            targets = torch.baddbmm(weights[:, here], feedback[:, here, :start], errors[:, :start])
            # 5. Take the given scales, or candidates that suit the group as the corrections have left it.
            if self._qparams is None:
                tried = _candidates(grid, targets, costs[:, here])[:, :, None]
            else:
                tried = _given_qparams(grid, self._qparams, order[:, here], rows, values.shape[1]).unsqueeze(3)
            # 6. Round the batch column by column, with error feedback within it.
            within = feedback[:, here, here]
            rounded, best = _round_columns(grid, weights[:, here], targets, within, costs[:, here], tried)
            torch.sub(weights[:, here], rounded, out=errors[:, here])
            if self._qparams is None:
                chosen.append(best)
        # 7. Put the columns, and their groups, back in their own order.
        rounded = weights.sub_(errors).flatten(0, 1)[order.flatten().argsort()].t()
        if self._qparams is not None:
            return rounded, None
        groups = order[:, :: self._batch].flatten().argsort()
        return rounded, torch.cat(chosen, dim=2).flatten(1, 2)[:, groups].transpose(1, 2)


@without_tf32()
def gptq(
    inputs: Hessian,
    weight: Tensor,
    grid: Grid,
    rotation: int = 0,
    qparams: Tensor | None = None,
    *,
    outputs: Hessian | None = None,
) -> Rounded:
    """With the Hessians bound, this is the `Solver` that minimizes the error of the layer's output.

    With `outputs`, which comes from `for_unit_rows`, the rows also correct each other's errors.
    """
    weight, width = rotate(weight.float(), rotation), weight.shape[1]
    if qparams is None and (grid.group_size == width or width % grid.group_size):
        qparams = search_qparams(weight, grid)
    loop = _ColumnLoop(inputs, weight, grid, rotation, qparams)
    if stages := stages_for(outputs, weight) if outputs else []:
        errors, parts = torch.empty_like(weight), []
        for stage in stages:
            rows = stage.rows.flatten()
            rounded, chosen = loop.run(stage.targets(weight, errors), rows)
            errors[rows] = weight[rows] - rounded
            if chosen is not None:
                parts.append(chosen)
        rounded, places = errors.neg_().add_(weight), torch.cat([stage.rows.flatten() for stage in stages]).argsort()
        chosen = torch.cat(parts, dim=1)[:, places] if parts else None
    else:
        rounded, chosen = loop.run(weight, torch.arange(len(weight), device=weight.device))
    del weight, loop
    # The values now lie on the grid, so round-to-nearest only looks up their levels.
    return search(rounded.contiguous(), grid, qparams=qparams if chosen is None else chosen.flatten(1))


@without_tf32()
def share_left(
    inputs: Hessian, rotation: int, device: torch.device, tokens: Tensor | None = None, repeats: float = 1
) -> float:
    """Estimate the share of round-to-nearest's noise that GPTQ cannot correct, and that reaches the output.

    The Hessian alone gives the mean over its tokens, weighted by their power. A few huge tokens can decide that mean,
    and GPTQ fits those almost exactly. So with `tokens`, a sample of the inputs, the share is that of a typical one.
    `repeats` is how often the Hessian may have seen each of them.
    """
    covariance = rotated(inputs, device, rotation)
    order = activation_order(covariance)
    feedback, costs = ldl_factors(covariance, order)
    del covariance
    if tokens is None or not tokens.any():
        return costs.mean().item()
    unit = inputs.copy_on(device).diagonal(dim1=1, dim2=2).mean().sqrt()
    x = rotate(tokens[tokens.any(1)].to(device, torch.float32) / unit, rotation)
    x = x.t().unflatten(0, order.shape).take_along_dim(order[..., None], 1)
    errors = torch.linalg.solve_triangular(feedback.mT, x, upper=True, unitriangular=True).square()
    # These tokens are in the Hessian. A token's leverage tells how much larger its error would be if it were not.
    leverage = repeats * (1 - shrinkage(inputs)) * (errors / costs[..., None]).sum(1)
    power = x.square().sum((0, 1))
    shares = (errors.sum(1) / (1 - leverage).clamp(min=DAMPING)).sum(0) / power
    weights = power.clamp(max=_HUGE_TOKEN * power.median())
    share = ((shares.clamp(max=1) * weights).nansum() / weights.sum()).item()
    # The tokens of one image are alike, which no single token's leverage shows. So trust a Hessian of repeated samples
    # no further than the shrinkage for its distinct ones.
    return max(share, shrinkage(inputs, repeats)) if repeats > 1 else share
