"""The `Layout` class, the registry of layouts, and the functions that work on a weight of any layout."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..packed import Packed
from .scales import ScaleSpec

OLDEST_HOST = (0, 30)
"""The oldest release of ComfyUI that the pack supports."""
PRE_SCALE = "pre_scale"
"""The optional part that multiplies each column of the input before any rotation. It counts as part of the matrix."""
ROTATION = "group"
"""The key of the setting that holds the Hadamard rotation size, or 0 for none. Pickled models depend on this key."""


@dataclass(frozen=True)
class ComfyFormat:
    """How ComfyUI names and stores a layout."""

    name: str
    kitchen_class: str
    codes: torch.dtype
    keys: Mapping[str, tuple[str, torch.dtype | None]]
    """Maps each part to its key in a file and, if the part is held as raw bytes in memory, its dtype in the file."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The layout settings that this format's name implies."""
    since: tuple[int, int] | None = OLDEST_HOST
    """The oldest release of ComfyUI that reads the format, or None if no release is known to."""
    always_rounds: bool = False
    """Whether ComfyUI quantizes the layer's activations even if the file says not to."""
    is_misread: Callable[[Packed], bool] = lambda weight: False
    """True for a weight that ComfyUI would load and then multiply wrongly."""


@dataclass(frozen=True)
class Axis:
    """How the rows of the matrix map onto one of its parts, so that the part can be split by rows."""

    dim: int = 0
    rows: int = 1
    """How many rows of the matrix share one index along `dim`."""
    swizzled: bool = False


@dataclass(frozen=True)
class Layout:
    """One way to store a quantized matrix, with all that the rest of the pack needs to know about it."""

    name: str
    decode: Callable[[Packed], Tensor]
    """Dequantizes to a float32 matrix, which may be padded. It uses no fp8 dtype, so that it runs on any device."""
    padding: int = 1
    """Files pad both dimensions of the matrix to a multiple of this."""
    by_row: bool = False
    """Whether each row can be decoded from the same row of the codes and of the per-row parts."""
    byte_scales: Callable[[Packed], list[Tensor]] = lambda weight: []
    """Decodes the scales that are stored as raw bytes, so that a loader can check that they are finite."""
    check: Callable[[Packed], None] = lambda weight: None
    """Raises ValueError for stored values that a correct writer of the format never produces."""
    label: str | Callable[[Packed], str] = ""
    """The name in reports: a format string over the weight's settings, or a function of the weight."""
    axis: Callable[[Packed, str], Axis] | None = None
    """Gives the row axis of a part. A weight is split by rows only if this, `by_row` or `split` is set."""
    split: Callable[[Packed, int], list[Packed]] | None = None
    """Splits a weight into slabs of the given number of rows, for a layout that `axis` cannot describe."""
    shared_parts: tuple[str, ...] = ()
    """The parts that all rows share, in addition to `input_scales` and `input_factors`."""
    input_scales: tuple[str, ...] = ()
    """The parts that hold a static scale for quantizing the activations."""
    input_factors: tuple[str, ...] = ()
    """The parts that hold a smoothing factor for each input channel."""
    is_rotated: bool = False
    """Whether weights and activations get a block Hadamard rotation, whose size is the setting `ROTATION`."""
    is_fp8: Callable[[Packed], bool] = lambda weight: False
    """Whether the codes are fp8, which has a larger rounding error than int8."""
    comfy_formats: tuple[ComfyFormat, ...] = ()
    changes_stock_width: bool = False
    """Whether ComfyUI's format stores the codes under `weight` with fewer columns than the matrix has."""
    comfy_format: Callable[[Packed], ComfyFormat | None] | None = None
    """Replaces `comfy_formats` for a layout that wraps another layout."""
    scales: Callable[[Packed], Mapping[str, ScaleSpec]] = lambda weight: {}
    """Gives the required shape and dtype of each scale, for `with_checked_scales`. A weight may lack some."""

    def is_shared(self, part: str) -> bool:
        return part in (*self.shared_parts, *self.input_scales, *self.input_factors)


LAYOUTS: dict[str, Layout] = {}


def register_layout(layout: Layout) -> str:
    LAYOUTS[layout.name] = layout
    return layout.name


def with_checked_scales(packed: Packed) -> Packed:
    """Convert the scales from their form in a file to the layout's. Raises ValueError for a wrong dtype or shape."""
    layout = LAYOUTS[packed.layout]
    needed = {name: ScaleSpec((packed.shape[-1],), "float") for name in layout.input_factors}
    needed |= {
        name: ScaleSpec(packed.parts[name].shape, "float") for name in layout.input_scales if name in packed.parts
    }
    needed |= layout.scales(packed)
    parts = {name: needed[name].checked(name, part) if name in needed else part for name, part in packed.parts.items()}
    return replace(packed, parts=parts)


def split_pre_scale(packed: Packed) -> tuple[Packed, Tensor | None]:
    """Return the weight without its `PRE_SCALE`, and that part or None. No decoder or kernel has to know of it."""
    if PRE_SCALE not in packed.parts or PRE_SCALE not in LAYOUTS[packed.layout].input_factors:
        return packed, None
    parts = {name: part for name, part in packed.parts.items() if name != PRE_SCALE}
    return replace(packed, parts=parts), packed.parts[PRE_SCALE]


def has_pre_scale(packed: Packed) -> bool:
    return PRE_SCALE in packed.parts


def decode(packed: Packed, dtype: torch.dtype = torch.float32) -> Tensor:
    """Dequantize a weight to a dense matrix without padding."""
    rows, columns = packed.shape[-2:]
    packed, pre_scale = split_pre_scale(packed)
    matrix = LAYOUTS[packed.layout].decode(packed)[..., :rows, :columns]
    return (matrix if pre_scale is None else matrix * pre_scale.float()).to(dtype).contiguous()


def decode_rows(packed: Packed, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Dequantize the given rows. A layout that is stored by row decodes no others."""
    layout = LAYOUTS[packed.layout]
    per_row_parts = {
        name: part for name, part in packed.parts.items() if part.numel() > 1 and not layout.is_shared(name)
    }
    if not layout.by_row or any(len(t) != packed.shape[0] for t in (packed.codes, *per_row_parts.values())):
        return decode(packed, dtype).index_select(0, rows)
    if not len(rows):
        return packed.codes.new_empty((0, packed.shape[1]), dtype=dtype)
    parts = {**packed.parts, **{name: part.index_select(0, rows) for name, part in per_row_parts.items()}}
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
