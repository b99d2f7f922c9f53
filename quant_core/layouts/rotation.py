"""ComfyUI's rotation, which spreads an outlier over a run of columns. It is its own inverse."""

import functools

import torch
from torch import Tensor

ROTATION_SIZES = (4, 16, 64, 256, 1024, 4096)


@functools.cache
def _matrix(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):  # The cached matrix may later meet autograd.
        base = 0.5 - torch.eye(4, dtype=torch.float32, device="cpu").flip(0).contiguous()
        matrix = base
        while len(matrix) < size:
            matrix = torch.kron(matrix, base)
        return matrix.to(device, dtype)


def rotate(rows: Tensor, size: int) -> Tensor:
    """Rotate each run of `size` columns; 0 means no rotation.

    Two smaller products would be faster, but one product rounds exactly as ComfyUI does, and a last-bit
    difference can flip an activation's code.
    """
    if not size:
        return rows
    # Tensors made while torch.compile traces are fakes, which must not be cached.
    build = _matrix if type(rows) is Tensor else _matrix.__wrapped__
    return (rows.reshape(-1, size) @ build(size, rows.device, rows.dtype)).view(rows.shape)


def fitting_rotation(width: int, largest: int, smallest: int = 16) -> int:
    """The largest rotation size up to `largest` that divides the width, or 0."""
    return max((size for size in ROTATION_SIZES if smallest <= size <= largest and width % size == 0), default=0)
