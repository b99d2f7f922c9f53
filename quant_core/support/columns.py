"""How much the input columns of a weight differ in size."""

from torch import Tensor

UNBALANCED = 5.0


def imbalance(rows: Tensor) -> float:
    """The norm of a weight's large columns over that of its small ones, from some of its rows.

    The sixths at both ends are compared, so that a few outliers or dead columns do not count.
    """
    norms = rows.float().norm(dim=0).cpu()
    norms = norms[norms.isfinite() & (norms > 0)]
    return (norms.quantile(5 / 6) / norms.quantile(1 / 6)).item() if len(norms) else 1.0
