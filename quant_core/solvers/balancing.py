"""Column balancing: divide each column of a weight by its norm, and multiply the layer's input by the same.

The product is unchanged, but the rounding error is not. The Hadamard rotation gives all columns of a block the same
absolute error, which is large for a column of small weights. After balancing, each column's error is in proportion to
its weights. This is the rescaling of SmoothQuant (Xiao et al., 2023) and AWQ (Lin et al., 2024), taken from the weight
alone, so that it needs no calibration.
"""

import torch
from torch import Tensor

SCALE_DTYPE = torch.bfloat16
_LIMIT = 20
"""No scale is further from 1 than this factor, so that a scaled float16 input keeps its precision."""


def column_scales(weight: Tensor) -> Tensor:
    """Return the norm of each column, as a multiple of their geometric mean. A column of zeros gets the least scale."""
    norms = torch.linalg.vector_norm(weight, dim=0, dtype=torch.float32)
    typical = torch.where(norms > 0, norms.log(), torch.nan).nanmean().exp()
    return (norms / typical).nan_to_num(1).clamp(1 / _LIMIT, _LIMIT).to(SCALE_DTYPE)


def expected_gain(rows: Tensor) -> float:
    """Estimate, from some rows of a weight, the factor by which balancing lowers the power of GPTQ's error.

    That power goes with the weight's mean square times the geometric mean of the Hessian's pivots. So the factor is the
    arithmetic mean of the squared scales over their geometric mean.
    """
    squares = column_scales(rows).float().square()
    return (squares.mean() / squares.log().mean().exp()).item()
