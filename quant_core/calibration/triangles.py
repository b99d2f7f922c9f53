"""Store only half of each symmetric block of a Hessian, with its triangles packed into one rectangle."""

import torch
from torch import Tensor

from ..solvers.hessians import Hessian


def stored_shape(width: int, side: int) -> tuple[int, int, int]:
    """A block of an odd side stays square."""
    return (width // side, side, side) if side % 2 else (width // side, side + 1, side // 2)


def to_triangles(squares: Tensor) -> Tensor:
    blocks, side, _ = squares.shape
    if side % 2:
        return squares
    half, stored = side // 2, squares.new_zeros(stored_shape(blocks * side, side))
    stored[:, :half] = squares[:, half:, :half]
    stored[:, half + 1 :] = squares[:, :half, :half].tril()
    stored[:, half:side] += squares[:, half:, half:].triu()
    return stored


def _to_squares(stored: Tensor) -> Tensor:
    blocks, _, half = stored.shape
    corner, first, second = stored[:, :half], stored[:, half + 1 :], stored[:, half:-1]
    squares = stored.new_empty(blocks, 2 * half, 2 * half)
    squares[:, half:, :half], squares[:, :half, half:] = corner, corner.mT
    squares[:, :half, :half] = first.tril() + first.tril(-1).mT
    squares[:, half:, half:] = second.triu() + second.triu(1).mT
    return squares


class TriangleHessian(Hessian):
    """A Hessian that is stored by `to_triangles`."""

    triangles: Tensor

    def __init__(self, triangles: Tensor, samples: int) -> None:
        vars(self).update(triangles=triangles, samples=samples)

    @property
    def covariance(self) -> Tensor:
        return _to_squares(self.triangles)

    @property
    def stored(self) -> Tensor:
        return self.triangles

    @property
    def side(self) -> int:
        return 2 * self.triangles.shape[2]

    def copy_on(self, device: torch.device) -> Tensor:
        return _to_squares(self.triangles.to(device))


def hessian_of(stored: Tensor, samples: int) -> Hessian:
    return Hessian(stored, samples) if stored.shape[1] == stored.shape[2] else TriangleHessian(stored, samples)
