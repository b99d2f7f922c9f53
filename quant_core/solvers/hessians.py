"""The Hessians that GPTQ works with, and how they are damped and factorized.

A Hessian is block diagonal. Its blocks do not affect each other, so they are processed side by side, as a batch.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..errors import Wording
from ..layouts.rotation import rotate

EVERY_INPUT = 1 << 40
"""The sample count of a Hessian that covers every input that its layer can get, and so needs no shrinkage."""
DAMPING = 0.01
_MORE_DAMPING = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
"""Shares of the diagonal that are added in turn while the Cholesky factorization fails from rounding errors."""


@dataclass(frozen=True)
class Hessian:
    """The second moments of a layer's inputs: the Hessian of its squared output error, for each row of the weight."""

    covariance: Tensor
    """[blocks, side, side]: the diagonal blocks of the sum of `x.T @ x`, with the mean left in."""
    samples: int
    outputs: ClassVar["Hessian | None"] = None
    """The Hessian over the layer's outputs. Only a `KroneckerHessian` has one."""

    @property
    def stored(self) -> Tensor:
        """The tensor that holds the statistics in memory. Layers with the same input share it."""
        return self.covariance

    @property
    def side(self) -> int:
        """The block size."""
        return self.covariance.shape[1]

    def copy_on(self, device: torch.device) -> Tensor:
        return self.covariance.to(device, torch.float32, copy=True)


class ScaledHessian(Hessian):
    """The Hessian that results if each column of the data is multiplied by one of `scales`."""

    original: Hessian
    scales: Tensor

    def __init__(self, original: Hessian, scales: Tensor) -> None:
        vars(self).update(original=original, scales=scales, samples=original.samples)

    @property
    def side(self) -> int:
        return self.original.side

    def copy_on(self, device: torch.device) -> Tensor:
        scales = self.scales.to(device, torch.float32).view(-1, self.side)
        return self.original.copy_on(device).mul_(scales[:, :, None]).mul_(scales[:, None])


class KroneckerHessian(Hessian):
    """The Hessian of the model's output error, as the Kronecker product of one over inputs and one over outputs.

    `outputs` holds the second moments of the gradients that reach the layer's outputs (as in K-FAC). In every other
    respect this is the Hessian over the inputs.
    """

    inputs: Hessian

    def __init__(self, inputs: Hessian, outputs: Hessian) -> None:
        vars(self).update(inputs=inputs, outputs=outputs, samples=inputs.samples)

    @property
    def covariance(self) -> Tensor:
        return self.inputs.covariance

    @property
    def stored(self) -> Tensor:
        return self.inputs.stored

    @property
    def side(self) -> int:
        return self.inputs.side

    def copy_on(self, device: torch.device) -> Tensor:
        return self.inputs.copy_on(device)


class Rounding(Wording):
    """Whether a layer was quantized with GPTQ and, if not, why."""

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


def shrinkage(hessian: Hessian, repeats: float = 1) -> float:
    """Return the share by which correlations are shrunk toward zero. It is larger the fewer samples there were."""
    return min(0.5, 0.3 * math.sqrt(hessian.side * repeats / hessian.samples))


def regularized(hessian: Hessian, device: torch.device, damping: float = DAMPING) -> Tensor:
    """Return the blocks with a mean diagonal of about 1, after shrinkage and damping.

    Correlations from few samples are partly chance, and a solver that trusts them does worse on new inputs.
    """
    covariance = hessian.copy_on(device)
    power = covariance.diagonal(dim1=1, dim2=2).clone()
    if not hessian.samples:
        raise UnusableStatistics(Rounding.NO_INPUT)
    if not covariance.isfinite().all() or not power.mean() > 0:
        raise UnusableStatistics(Rounding.SINGULAR)
    covariance /= power.mean()
    power /= power.mean()
    size = power.sqrt()
    if covariance.shape[1] > 1 and (covariance.abs() >= 0.9999 * size[:, :, None] * size[:, None]).all():
        raise UnusableStatistics(Rounding.INPUTS_ALIKE)
    # GPTQ damps by the mean of the diagonal. A few huge inputs can decide that mean, so the median is used here.
    share, typical = shrinkage(hessian), power.median().clamp(min=DAMPING)
    added = share * typical + damping * (power * typical).sqrt().maximum(typical)
    covariance.mul_(1 - share).diagonal(dim1=1, dim2=2).add_(added)
    return covariance


def _widened(covariance: Tensor, multiple: int) -> Tensor:
    """Join neighbouring blocks until the block size is a multiple of `multiple`."""
    joined = multiple // math.gcd(covariance.shape[1], multiple)
    return covariance if joined == 1 else torch.stack([torch.block_diag(*some) for some in covariance.split(joined)])


def rotated(hessian: Hessian, device: torch.device, rotation: int, group_size: int = 1) -> Tensor:
    """Return the regularized Hessian of the inputs after the Hadamard rotation, in blocks that hold whole groups."""
    covariance = _widened(regularized(hessian, device), math.lcm(group_size, rotation or 1))
    return rotate(rotate(covariance, rotation).transpose(1, 2).contiguous(), rotation)


def activation_order(covariance: Tensor, group_size: int = 1) -> Tensor:
    """Return each block's columns from the largest input down. The columns of a group stay together."""
    power = covariance.diagonal(dim1=1, dim2=2)
    power, inner = power.unflatten(1, (-1, group_size)).sort(dim=2, descending=True, stable=True)
    outer = power[:, :, 0].argsort(dim=1, descending=True, stable=True)[:, :, None]
    return (outer * group_size + inner.take_along_dim(outer, 1)).flatten(1)


def ldl_factors(covariance: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Hessian's LDL factors, for columns that are quantized in this order.

    The first holds, at [block, j, i], how much of column i's error the later column j corrects. The second holds the
    cost of each column's error once all later columns have corrected what they can.
    """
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
