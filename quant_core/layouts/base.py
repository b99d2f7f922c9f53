"""The table of layouts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..packed import Packed
from .scales import ScaleSpec

OLDEST_HOST = (0, 30)
ROTATION = "group"
"""The setting that holds a rotated layout's rotation size, or 0. Pickled models hold it under this name."""


@dataclass(frozen=True)
class ComfyFormat:
    """How ComfyUI names and stores a layout."""

    name: str
    kitchen_class: str
    codes: torch.dtype
    keys: Mapping[str, tuple[str, torch.dtype | None]]
    """For each part its key in a file, and the dtype that it has there if it is held as bytes."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Those that the name stands for."""
    since: tuple[int, int] | None = OLDEST_HOST
    """The oldest release of ComfyUI that opens it. None if none is known to."""
    always_rounds: bool = False
    """ComfyUI rounds the layer's input even if the file says not to."""
    is_misread: Callable[[Packed], bool] = lambda weight: False
    """True for a weight that ComfyUI would load and then multiply wrongly."""


@dataclass(frozen=True)
class Axis:
    """Where the rows of the matrix lie in one of its parts."""

    dim: int = 0
    rows: int = 1
    """Of the matrix, for each index along `dim`."""
    swizzled: bool = False


@dataclass(frozen=True)
class Layout:
    name: str
    decode: Callable[[Packed], Tensor]
    """The float32 matrix, in plain torch with no fp8 dtype, so that it runs on every device. May be padded."""
    padding: int = 1
    """Files round both sides of the matrix up to a multiple of this."""
    by_row: bool = False
    """Row r depends only on row r of the codes and of each part that has a row for each."""
    byte_scales: Callable[[Packed], list[Tensor]] = lambda weight: []
    """The scales that are held as bytes, decoded, so that a file's can be checked."""
    check: Callable[[Packed], None] = lambda weight: None
    """Raises ValueError for stored values that no writer of the format gives."""
    label: str | Callable[[Packed], str] = ""
    """A name for reports, with settings in braces."""
    axis: Callable[[Packed, str], Axis] | None = None
    """Of each part, where it is not simply the first. With neither this nor `by_row`, a weight is never cut."""
    split: Callable[[Packed, int], list[Packed]] | None = None
    """Cuts a weight into slabs of so many rows, where axes cannot say how."""
    shared_parts: tuple[str, ...] = ()
    """Those that all rows share, besides the two kinds below."""
    input_scales: tuple[str, ...] = ()
    """Parts that hold a fixed scale for rounding the input."""
    input_factors: tuple[str, ...] = ()
    """Parts that multiply each column of the input."""
    is_rotated: bool = False
    """Weights and inputs are rotated, in runs of as many columns as the setting `ROTATION` says."""
    is_fp8: Callable[[Packed], bool] = lambda weight: False
    """The codes are fp8, which rounds more coarsely than integers of 8 bits do."""
    comfy_formats: tuple[ComfyFormat, ...] = ()
    changes_stock_width: bool = False
    """ComfyUI's format stores the codes under `weight`, but with fewer columns than the matrix has."""
    comfy_format: Callable[[Packed], ComfyFormat | None] | None = None
    """In place of `comfy_formats`, for a layout that holds another."""
    scales: Callable[[Packed], Mapping[str, ScaleSpec]] = lambda weight: {}
    """What each part that is a scale must be, for `with_checked_scales`. A weight need not have them all."""

    def is_shared(self, part: str) -> bool:
        return part in (*self.shared_parts, *self.input_scales, *self.input_factors)


LAYOUTS: dict[str, Layout] = {}


def register_layout(layout: Layout) -> str:
    LAYOUTS[layout.name] = layout
    return layout.name


def with_checked_scales(packed: Packed) -> Packed:
    """Takes the scales as a file stores them. Raises ValueError for one of the wrong type or shape."""
    layout = LAYOUTS[packed.layout]
    needed = {name: ScaleSpec((packed.shape[-1],), "float") for name in layout.input_factors}
    needed |= {
        name: ScaleSpec(packed.parts[name].shape, "float") for name in layout.input_scales if name in packed.parts
    }
    needed |= layout.scales(packed)
    parts = {name: needed[name].checked(name, part) if name in needed else part for name, part in packed.parts.items()}
    return replace(packed, parts=parts)


def decode(packed: Packed, dtype: torch.dtype = torch.float32) -> Tensor:
    rows, columns = packed.shape[-2:]
    return LAYOUTS[packed.layout].decode(packed)[..., :rows, :columns].to(dtype).contiguous()


def decode_rows(packed: Packed, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The given rows of the matrix. A layout that is stored by row decodes no others."""
    layout = LAYOUTS[packed.layout]
    own = {name: part for name, part in packed.parts.items() if part.numel() > 1 and not layout.is_shared(name)}
    if not layout.by_row or any(len(t) != packed.shape[0] for t in (packed.codes, *own.values())):
        return decode(packed, dtype).index_select(0, rows)
    if not len(rows):
        return packed.codes.new_empty((0, packed.shape[1]), dtype=dtype)
    parts = {**packed.parts, **{name: part.index_select(0, rows) for name, part in own.items()}}
    codes = packed.codes.index_select(0, rows)
    return decode(replace(packed, shape=(len(rows), packed.shape[1]), codes=codes, parts=parts), dtype)


def label(packed: Packed) -> str:
    text = LAYOUTS[packed.layout].label
    return text(packed) if callable(text) else text.format_map(packed.settings) or packed.layout


def rotation_of(packed: Packed) -> int:
    return packed.settings[ROTATION] if LAYOUTS[packed.layout].is_rotated else 0


def comfy_format_of(packed: Packed) -> ComfyFormat | None:
    layout = LAYOUTS[packed.layout]
    if layout.comfy_format:
        return layout.comfy_format(packed)
    return next((form for form in layout.comfy_formats if form.settings.items() <= packed.settings.items()), None)
