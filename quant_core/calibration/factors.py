"""A Hessian that is stored as a factor model: its diagonal, and the strongest few directions of its correlations."""

import torch
from torch import Tensor

from ..solvers.hessians import Hessian


class FactoredHessian(Hessian):
    factors: Tensor
    """[blocks, 1 + directions, side]. The first row of a block is its diagonal, and the others are the loadings."""

    def __init__(self, factors: Tensor, samples: int) -> None:
        vars(self).update(factors=factors, samples=samples)

    @property
    def covariance(self) -> Tensor:
        return self.copy_on(self.factors.device)

    @property
    def stored(self) -> Tensor:
        return self.factors

    @property
    def side(self) -> int:
        return self.factors.shape[2]

    def copy_on(self, device: torch.device) -> Tensor:
        factors = self.factors.to(device)
        power = factors[:, 0]
        loadings = factors[:, 1:] * power.sqrt()[:, None]
        with torch.autocast(device.type, enabled=False):
            covariance = loadings.mT @ loadings
        covariance.diagonal(dim1=1, dim2=2).copy_(power)
        return covariance
