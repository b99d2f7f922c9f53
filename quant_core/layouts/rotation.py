"""Block Hadamard rotation, as ComfyUI's ConvRot applies it.

The rotation spreads an outlier over its block of columns. Its matrix is symmetric and orthogonal, so it is its own
inverse.
"""

import functools

import torch
from torch import Tensor

ROTATION_SIZES = (4, 16, 64, 256, 1024, 4096)
_INNER_SIZE = 16


@functools.cache
def _matrix(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):  # The cached matrix may later be used under autograd.
        base = 0.5 - torch.eye(4, dtype=torch.float32, device="cpu").flip(0).contiguous()
        matrix = base
        while len(matrix) < size:
            matrix = torch.kron(matrix, base)
        return matrix.to(device, dtype)


def _matrix_for(rows: Tensor, size: int) -> Tensor:
    # While torch.compile traces, new tensors are fake tensors, which must not be cached.
    build = _matrix if type(rows) is Tensor else _matrix.__wrapped__
    return build(size, rows.device, rows.dtype)


def rotate(rows: Tensor, size: int) -> Tensor:
    """Rotate each block of `size` columns in one matmul, which rounds exactly as ComfyUI does. 0 means no rotation."""
    if not size:
        return rows
    return (rows.reshape(-1, size) @ _matrix_for(rows, size)).view(rows.shape)


def rotate_in_two_steps(rows: Tensor, size: int) -> Tensor:
    """Apply the same rotation with less arithmetic (an eighth at size 256). The last bit of a result may differ.

    The Hadamard matrix is the Kronecker product of two smaller ones, so each block is reshaped to a matrix and
    multiplied from both sides. That is done in float32, so that a narrower dtype is rounded only once.
    """
    if size <= _INNER_SIZE:
        return rotate(rows, size)
    blocks = rotate(rows.float(), _INNER_SIZE).view(-1, size // _INNER_SIZE, _INNER_SIZE)
    outer = _matrix_for(blocks, size // _INNER_SIZE).expand(len(blocks), -1, -1)
    return torch.bmm(outer, blocks).view(rows.shape).to(rows.dtype)


def fitting_rotation(width: int, largest: int, smallest: int = 16) -> int:
    """Return the largest rotation size up to `largest` that divides the width, or 0 if there is none."""
    return max((size for size in ROTATION_SIZES if smallest <= size <= largest and width % size == 0), default=0)
