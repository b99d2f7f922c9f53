"""The principal components of a layer's inputs, and the error that a change of the weight makes on those inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..support.devices import CPU
from ..support.precision import without_tf32
from .hessians import Hessian

MOST_RANK = 512
_SLAB_ROWS = 1024
_cache = WeakIdKeyDictionary()
"""The components, keyed by the tensor that stores a Hessian. All modulation layers of a model share one Hessian."""


@dataclass(frozen=True)
class PrincipalComponents:
    """The eigendecomposition of a layer's Hessian."""

    directions: Tensor
    """The leading eigenvectors as orthonormal rows, strongest first. There are at most `MOST_RANK`."""
    powers: Tensor
    """All of the eigenvalues, in the same order."""

    def missed(self, rank: int) -> float:
        """Return the share of the inputs' norm that lies outside the first `rank` directions."""
        return (self.powers[rank:].sum() / self.powers.sum()).sqrt().item()


def _decomposed(covariance: Tensor) -> PrincipalComponents | None:
    if not covariance.isfinite().all() or not covariance.trace() > 0:
        return None
    powers, vectors = torch.linalg.eigh(covariance.double())
    return PrincipalComponents(vectors.T.flip(0)[:MOST_RANK].float(), powers.flip(0).clamp(min=0))


def components_of(inputs: Hessian) -> PrincipalComponents | None:
    """Decompose a full (single-block) Hessian in float64 on the CPU. Returns None if it is zero or not finite."""
    if inputs.stored not in _cache:
        _cache[inputs.stored] = _decomposed(inputs.copy_on(CPU)[0])
    return _cache[inputs.stored]


@without_tf32()
def output_power(matrix: Tensor, inputs: Hessian) -> Tensor:
    """Return the trace of `W H W.T`: the output's power when the input channels have a mean power of 1."""
    covariance = inputs.covariance.to(matrix.device)
    slabs = (rows.unflatten(1, covariance.shape[:2]).transpose(0, 1) for rows in matrix.split(_SLAB_ROWS))
    power = torch.stack([(slab @ covariance).mul_(slab).sum() for slab in slabs]).sum()
    return power.clamp(min=0) / covariance.diagonal(dim1=1, dim2=2).mean()
