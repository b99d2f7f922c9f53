"""Symmetric integers."""

from torch import Tensor

from ..packed import Packed
from .base import Layout, register_layout
from .codes import scale_groups, unpack_int4
from .rotation import rotate


def _int8(weight: Packed) -> Tensor:
    """Codes int8 [O, I]; `scale` scalar or [O, 1]; the setting `group` is the rotation's, or 0."""
    return rotate(weight.codes.float().mul_(weight.parts["scale"]), weight.settings["group"])


def _rotated_int4(weight: Packed) -> Tensor:
    """Codes [O, I/2], two's complement, low half first; `scale` [O]."""
    values = unpack_int4(weight.codes).float().mul_(weight.parts["scale"].reshape(-1, 1))
    return rotate(values, weight.settings["group"])


def _grouped_int4(weight: Packed) -> Tensor:
    """Codes as above; `scale` [O, groups]."""
    return scale_groups(unpack_int4(weight.codes).float(), weight.parts["scale"])


INT8 = register_layout(Layout("int8", _int8, by_row=True))
ROTATED_INT4 = register_layout(Layout("rotated_int4", _rotated_int4, by_row=True))
GROUPED_INT4 = register_layout(Layout("grouped_int4", _grouped_int4, by_row=True))
