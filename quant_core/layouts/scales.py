"""Validation of the scales in a file. Without it, a decoder would silently broadcast or cast a wrong scale."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .codes import fp8_to_float, round_up

BYTE_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "e8m0": torch.float8_e8m0fnu}


@dataclass(frozen=True)
class ScaleSpec:
    """The shape and number format that a layout requires of one of its scales."""

    shape: tuple[int, ...] = ()
    kind: str = "float32"
    """`float32` converts to that dtype and `float` keeps the stored one. A kind in `BYTE_DTYPES` is held as uint8."""

    @classmethod
    def swizzled(cls, rows: int, blocks: int, kind: str) -> "ScaleSpec":
        return cls((round_up(rows, 128), round_up(blocks, 4)), kind)

    @classmethod
    def by_row(cls, stored: Tensor, rows: int) -> "ScaleSpec":
        """Require one scale for each row, unless a single scale is stored for the whole matrix."""
        return cls(() if stored.numel() == 1 and rows > 1 else (rows, 1))

    def checked(self, name: str, stored: Tensor) -> Tensor:
        """Validate and convert a stored scale. It may be stored flat, or with more or fewer dimensions of size 1."""
        sides, needed = ([side for side in shape if side != 1] for shape in (stored.shape, self.shape))
        if sides != needed and tuple(stored.shape) != (math.prod(self.shape),):
            fault = "is transposed: it has" if sides == needed[::-1] else "has"
            raise ValueError(f"its {name} {fault} the shape {tuple(stored.shape)} where {self.shape} is needed")
        stored = stored.reshape(self.shape)
        if self.kind in BYTE_DTYPES and stored.dtype in (torch.uint8, BYTE_DTYPES[self.kind]):
            return stored.view(torch.uint8)
        if not stored.is_floating_point() or (self.kind in BYTE_DTYPES and stored.element_size() == 1):
            raise ValueError(f"its {name} is {stored.dtype} where {self.kind} values are needed")
        if self.kind in BYTE_DTYPES:
            return as_bytes(stored, self.kind)
        return stored.float() if self.kind == "float32" or stored.element_size() == 1 else stored


def as_bytes(scales: Tensor, kind: str) -> Tensor:
    """Encode float scales as fp8 bytes. Raises ValueError unless that format holds them exactly."""
    scales = scales.float()
    if kind == "e8m0":
        data = (scales.contiguous().view(torch.int32) >> 23).to(torch.uint8)
    else:
        data = scales.clamp(max=torch.finfo(BYTE_DTYPES[kind]).max).to(BYTE_DTYPES[kind]).view(torch.uint8)
    if not scales.is_meta and not torch.equal(fp8_to_float(data, kind), scales):
        raise ValueError(f"its block scales are not finite {kind} values")
    return data
