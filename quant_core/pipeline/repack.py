"""Pack new values like an existing weight, as when a LoRA is merged into it."""

import contextlib
from dataclasses import replace

from torch import Tensor

from ..backends import PackedBackend, QuantBackend
from ..errors import QuantError
from ..layouts import LAYOUTS
from ..packed import Packed
from ..registry import build_backend
from ..tensor import wrap


def own_backend(weight: Packed) -> PackedBackend | None:
    """The backend that made the weight. None if its method or one of its options is unknown here."""
    with contextlib.suppress(QuantError):
        if weight.method and isinstance(backend := build_backend(weight.method, weight.options), PackedBackend):
            return backend
    return None


def _nearest_backend(weight: Packed) -> QuantBackend:
    if name := LAYOUTS[weight.layout].nearest_method:
        return build_backend(name.format_map(weight.settings), {})
    if 8 * weight.nbytes / (weight.shape[0] * weight.shape[1]) < 5.2:
        return build_backend("compressed_tensors_int4", {"group_size": 32, "symmetric": False})
    return build_backend("compressed_tensors_int8", {"group_size": -1})


def repack(old: Packed, values: Tensor) -> Tensor:
    """Pack by the method that made `old`, or else by the nearest one. Float if that does not fit the shape."""
    backend = own_backend(old) or _nearest_backend(old)
    if not isinstance(backend, PackedBackend) or backend.unfit(old.shape):
        return values.to(old.dtype)
    new = backend.config.pack(values, old.dtype)
    if old.settings.get("full_precision") and new.layout == old.layout:
        new = replace(new, settings={**new.settings, "full_precision": True})
    return wrap(new)
