"""What the width of the statistics' blocks is worth. Narrower ones are cut from one calibration."""

from dataclasses import replace
from typing import Any

import torch

from quant_core.solvers.hessians import Hessian


def _narrowed(inputs: Hessian, parts: int) -> Hessian:
    blocks, side, _ = (covariance := inputs.covariance).shape
    kept = max(size for size in range(1, side + 1) if side % size == 0 and size * parts <= blocks * side)
    tiles = covariance.view(blocks, side // kept, kept, side // kept, kept).diagonal(dim1=1, dim2=3)
    return Hessian(torch.movedim(tiles, 3, 1).flatten(0, 1).contiguous(), inputs.samples)


def narrowed(calibration: Any, parts: int) -> Any:
    """With blocks of at most this part of each layer's width."""
    records = calibration.layers.items()
    return replace(
        calibration, layers={n: replace(r, inputs=r.inputs and _narrowed(r.inputs, parts)) for n, r in records}
    )
