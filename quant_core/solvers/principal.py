"""The principal components of a layer's inputs, and the error that a change of the weight makes on those inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..support.devices import CPU
from ..support.precision import without_tf32
from .gptq import Hessian

MOST_RANK = 512
_SLAB_ROWS = 1024
_known = WeakIdKeyDictionary()
"""By the tensor that a Hessian is stored in. All modulation layers of a model share one."""


@dataclass(frozen=True)
class PrincipalComponents:
    directions: Tensor
    """Orthonormal rows, from the strongest down, and `MOST_RANK` of them at most."""
    powers: Tensor
    """The inputs' power along every direction, in the same order."""

    def missed(self, rank: int) -> float:
        """The part of the inputs that lies outside the first `rank` directions, as a share of their norm."""
        return (self.powers[rank:].sum() / self.powers.sum()).sqrt().item()


def _decomposed(covariance: Tensor) -> PrincipalComponents | None:
    if not covariance.isfinite().all() or not covariance.trace() > 0:
        return None
    powers, vectors = torch.linalg.eigh(covariance.double())
    return PrincipalComponents(vectors.T.flip(0)[:MOST_RANK].float(), powers.flip(0).clamp(min=0))


def components_of(inputs: Hessian) -> PrincipalComponents | None:
    """Of a Hessian of one block, or None if it is zero or not finite. It takes float64, and so the CPU."""
    if inputs.stored not in _known:
        _known[inputs.stored] = _decomposed(inputs.copy_on(CPU)[0])
    return _known[inputs.stored]


@without_tf32()
def output_power(matrix: Tensor, inputs: Hessian) -> Tensor:
    """The trace of `W H W.T`: the power of the matrix's output, for inputs whose columns have a mean power of 1."""
    covariance = inputs.covariance.to(matrix.device)
    slabs = (rows.unflatten(1, covariance.shape[:2]).transpose(0, 1) for rows in matrix.split(_SLAB_ROWS))
    power = torch.stack([(slab @ covariance).mul_(slab).sum() for slab in slabs]).sum()
    return power.clamp(min=0) / covariance.diagonal(dim1=1, dim2=2).mean()
