"""The principal components of a layer's inputs, and the error that a change of the weight makes on those inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..support.devices import CPU
from ..support.precision import without_tf32
from .error_feedback import Hessian

MOST_RANK = 512
_known = WeakIdKeyDictionary()
"""By the tensor that a Hessian is stored in. All modulation layers of a model share one."""


@dataclass(frozen=True)
class Components:
    directions: Tensor
    """Orthonormal rows, from the strongest down, and `MOST_RANK` of them at most."""
    powers: Tensor
    """The inputs' power along every direction, in the same order."""

    def missed(self, rank: int) -> float:
        """The part of the inputs that lies outside the first `rank` directions, as a share of their norm."""
        return (self.powers[rank:].sum() / self.powers.sum()).sqrt().item()


def _decomposed(covariance: Tensor) -> Components | None:
    if not covariance.isfinite().all() or not covariance.trace() > 0:
        return None
    powers, vectors = torch.linalg.eigh(covariance.double())
    return Components(vectors.T.flip(0)[:MOST_RANK].float(), powers.flip(0).clamp(min=0))


def components_of(inputs: Hessian) -> Components | None:
    """Of a Hessian of one block, or None if it is zero or not finite. It takes float64, and so the CPU."""
    if inputs.stored not in _known:
        _known[inputs.stored] = _decomposed(inputs.copy_on(CPU)[0])
    return _known[inputs.stored]


@without_tf32()
def output_power(matrix: Tensor, inputs: Hessian) -> Tensor:
    """Summed over the matrix's rows, for inputs whose columns have a mean power of 1. The Hessian must be one block."""
    covariance = inputs.covariance[0].to(matrix.device)
    return ((matrix @ covariance) * matrix).sum().clamp(min=0) / covariance.diagonal().mean()
