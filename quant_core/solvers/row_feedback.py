"""Error feedback between the rows of a weight, from a Hessian over the layer's outputs.

GPTQ treats every output of a layer alike. But the rest of the model passes on some combinations of outputs far more
than others, so rows can cancel each other's errors where it matters (Tseng et al., 2025, "Model-Preserving Adaptive
Rounding", known as YAQA). Rows are therefore quantized in a few stages, and each stage aims at targets that correct
the errors of the stages before it. Each stage repeats GPTQ's column loop, so more stages would cost more time.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..support.devices import CPU
from .hessians import Hessian, ScaledHessian, UnusableStatistics, regularized

STAGES = 3
_DAMPING = 0.3
"""Thirty times that of the inputs, because this Hessian comes from only a few backward passes."""


@dataclass(frozen=True)
class Stage:
    """Some rows of every block of the Hessian, which are quantized together."""

    rows: Tensor
    """[block, row in this stage]: indices into the weight."""
    earlier_rows: Tensor
    """[block, earlier row]: the rows of all earlier stages."""
    feedback: Tensor
    """[block, row in this stage, earlier row]: how much of each earlier row's error each row corrects."""

    def targets(self, weight: Tensor, errors: Tensor) -> Tensor:
        """Return this stage's rows, moved to correct `errors`: the weight less its quantized values so far."""
        return weight[self.rows].baddbmm_(self.feedback, errors[self.earlier_rows]).flatten(0, 1)


def for_unit_rows(outputs: Hessian, weight: Tensor) -> Hessian:
    """Return the Hessian for rows of norm 1. In that form it holds whatever scale a method then gives to each row."""
    return ScaledHessian(outputs, torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32))


def stages_for(outputs: Hessian, weight: Tensor) -> list[Stage]:
    """Plan the stages from a Hessian of `for_unit_rows`. There are none if that Hessian is unusable."""
    try:
        covariance = regularized(outputs, CPU, _DAMPING).double()
    except UnusableStatistics:
        return []
    # The rows whose errors cost the most go first, so that the most rows are left to correct them.
    order = covariance.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    covariance = covariance.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
    rows = order + torch.arange(0, len(weight), outputs.side, device=CPU)[:, None]
    norms = torch.linalg.vector_norm(weight, dim=1).cpu()[rows]
    stages, size = [], -(-outputs.side // STAGES)
    for start in range(0, outputs.side, size):
        done, here, free = slice(start), slice(start, start + size), slice(start, None)
        # The best change to all free rows solves H[free, free] @ change = H[free, done] @ errors.
        feedback = torch.linalg.solve(covariance[:, free, free], covariance[:, free, done])[:, :size].float()
        feedback = (feedback * norms[:, here, None] / norms[:, None, done]).nan_to_num(0, 0, 0)
        stages.append(Stage(*(part.to(weight.device) for part in (rows[:, here], rows[:, done], feedback))))
    return stages
