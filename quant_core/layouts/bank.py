"""The layout of a bank of experts: matrices of one shape and layout, stacked along a leading axis.

A bank's shape is (experts, rows, columns). Its settings hold the experts' `layout` and `settings`, and under `shapes`
the shape of each part for one expert. A part that has only one expert's values is shared by all experts.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..packed import Packed
from .base import LAYOUTS, ComfyFormat, Layout, comfy_format_of, decode, label, register_layout, rotation_of
from .integer import INT8


def bank_of(first: Packed, codes: Tensor, parts: Mapping[str, Tensor]) -> Packed:
    """Build a bank from stacked codes and parts. `first` is the first expert, which gives the layout and shapes."""
    shapes = {name: list(part.shape) for name, part in first.parts.items()}
    for name, part in parts.items():
        if part.numel() not in (math.prod(shapes[name]), len(codes) * math.prod(shapes[name])):
            raise ValueError(f"its {name} of shape {tuple(part.shape)} does not fit {len(codes)} experts")
    shape: Any = (len(codes), *first.shape)
    settings = {"layout": first.layout, "settings": dict(first.settings), "shapes": shapes}
    return Packed(BANK, shape, first.dtype, codes, dict(parts), settings)


def expert(bank: Packed, index: int) -> Packed:
    """Return one expert's matrix as a view of the bank's tensors."""
    settings, parts = bank.settings, {}
    for name, part in bank.parts.items():
        shape = settings["shapes"][name]
        parts[name] = part.reshape(-1, *shape)[0 if part.numel() == math.prod(shape) else index]
    shape = (bank.shape[-2], bank.shape[-1])
    return Packed(settings["layout"], shape, bank.dtype, bank.codes[index], parts, settings["settings"])


def matrices_of(weight: Packed) -> list[Packed]:
    """Return a bank's experts, or a list of just the weight if it is not a bank."""
    return [expert(weight, index) for index in range(len(weight.codes))] if weight.layout == BANK else [weight]


def _decode(bank: Packed) -> Tensor:
    values = bank.codes.new_empty(bank.shape, dtype=torch.float32)
    for target, matrix in zip(values, matrices_of(bank), strict=True):
        target.copy_(decode(matrix))
    return values


def _comfy_format(bank: Packed) -> ComfyFormat | None:
    first = expert(bank, 0)
    if (form := comfy_format_of(first)) is None:
        return None
    # ComfyUI forgets the Hadamard rotation when it takes an int8 expert out of its bank.
    is_misread = form.is_misread(first) or (first.layout == INT8 and bool(rotation_of(first)))
    return replace(form, is_misread=lambda weight: is_misread, always_rounds=False)


def _check(bank: Packed) -> None:
    for matrix in matrices_of(bank):
        LAYOUTS[matrix.layout].check(matrix)


BANK = register_layout(
    Layout(
        "bank",
        _decode,
        check=_check,
        byte_scales=lambda bank: [s for m in matrices_of(bank) for s in LAYOUTS[m.layout].byte_scales(m)],
        label=lambda bank: f"experts in {label(expert(bank, 0))}",
        comfy_format=_comfy_format,
    )
)
