"""Defines `Packed`, a quantized weight as plain tensors. Layouts, kernels and dialects all work on it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Packed:
    """A quantized matrix: its codes, its scales and other parts, and the name of the layout that decodes them."""

    layout: str
    shape: tuple[int, int]
    dtype: torch.dtype
    """The dtype that the weight reports and decodes to. A matrix multiplication uses its input's dtype instead."""
    codes: Tensor
    parts: Mapping[str, Tensor]
    """Scales and the like. Here and in `codes`, fp8 is held as uint8, which every device can store."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    method: str = ""
    """The method that made the weight; empty if it came from another program."""
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + sum(part.nbytes for part in self.parts.values())

    def map(self, function: Callable[[Tensor], Tensor]) -> "Packed":
        return replace(self, codes=function(self.codes), parts={k: function(v) for k, v in self.parts.items()})

    def to(self, device: torch.device) -> "Packed":
        return self.map(lambda tensor: tensor.to(device))


def shape_of(matrix: Tensor) -> tuple[int, int]:
    rows, columns = matrix.shape
    return rows, columns
