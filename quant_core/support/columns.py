"""A measure of how much the input columns of a weight differ in magnitude."""

from torch import Tensor

UNBALANCED = 5.0
"""The `imbalance` above which a layer counts as sensitive, and is left in float."""


def imbalance(rows: Tensor) -> float:
    """Estimate, from some rows of a weight, the ratio of its large column norms to its small ones.

    The 5/6 and 1/6 quantiles are compared, so that a few outliers or dead columns do not count.
    """
    norms = rows.float().norm(dim=0).cpu()
    norms = norms[norms.isfinite() & (norms > 0)]
    return (norms.quantile(5 / 6) / norms.quantile(1 / 6)).item() if len(norms) else 1.0
