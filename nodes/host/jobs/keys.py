"""Computes the cache keys for the store, which are exact digests of ComfyUI's weights, patches and settings."""

import enum
import os
import sys
import weakref
from collections.abc import Mapping
from typing import Any

import comfy.model_sampling
import torch
from comfy.weight_adapter import WeightAdapterBase
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from quant_core.store.digests import key_for, tensor_digest, version_of
from quant_core.support.cancel import check_cancel
from quant_core.tensor import is_packed, is_plain

_PLAIN = (str, int, float, torch.dtype, torch.device, enum.Enum, type(None))
_mapped_digests: weakref.WeakKeyDictionary[Any, dict[object, str]] = weakref.WeakKeyDictionary()
"""The digests of tensors in read-only mappings, by their storage. Only a change of the file can change those."""


class _NoDigest(Exception):
    """A value has no reliable digest."""

    pass


def _plain_tensors(weight: Any) -> tuple[Tensor, ...]:
    return weight.layout_cls.get_plain_tensors(weight) if is_packed(weight) else (weight,)


def _host_mapping(tensor: Tensor) -> Any:
    """ComfyUI's read-only mapping of the file that the tensor lies in, if it does."""
    return getattr(tensor.untyped_storage(), "_comfy_tensor_mmap_refs", (None,))[0]


def release_pages(weight: Tensor) -> None:
    """Free the RAM pages that reading a memory-mapped weight brought in. The system can read them again."""
    for mapping in filter(None, map(_host_mapping, _plain_tensors(weight))):
        mapping.bounce()


def _digest(tensor: Tensor) -> str:
    check_cancel()
    if (mapping := _host_mapping(tensor)) is None:
        return tensor_digest(tensor)
    # Windows lets nobody write to a file that is mapped.
    version = None if sys.platform == "win32" else version_of(os.fstat(mapping.get_file_handle()))
    known = _mapped_digests.setdefault(tensor.untyped_storage(), {})
    if (view := (version, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)) not in known:
        known[view] = tensor_digest(tensor)
        release_pages(tensor)
    return known[view]


def is_merge(value: Any) -> bool:
    """A merge node's patch is a list: the other model's weight with its decoder, and then that model's own patches."""
    match value:
        case list([(Tensor(), decoder), *_]):
            return callable(decoder)
    return False


def _key_data(value: Any) -> object:
    """Return plain data that identifies the value, with a digest in place of each tensor."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if is_packed(value):
        return [value.params.spec, _key_data(_plain_tensors(value))]
    if isinstance(value, Tensor) and is_plain(value):
        return tuple(value.shape) if value.is_meta else _digest(value)
    if isinstance(value, QuantizedTensor):  # One in a layout of ComfyUI's own, as a merge node passes it on.
        return [value._layout_cls, _key_data(value.state_dict())]
    if getattr(value, "is_nested", False):  # A latent of pictures and sound.
        return _key_data(list(value.unbind()))
    if isinstance(value, Mapping):
        return [[repr(key), _key_data(item)] for key, item in value.items()]
    if is_merge(value):
        return _key_data([value[0][0], *value[1:]])
    if isinstance(value, list | tuple | set):
        return [type(value).__name__, *map(_key_data, sorted(value) if isinstance(value, set) else value)]
    if isinstance(value, WeightAdapterBase):
        return [type(value).__name__, _key_data(value.weights)]
    classes = type(value).__mro__
    if isinstance(value, nn.Module) and any(cls.__module__ == comfy.model_sampling.__name__ for cls in classes):
        own = {name: item for name, item in vars(value).items() if not name.startswith("_")}
        return [[cls.__qualname__ for cls in classes], _key_data([own, value._buffers])]
    raise _NoDigest


def key_of(*values: Any) -> str | None:
    """Return a digest of the values, or None if they hold a function or an object of an unknown kind."""
    try:
        return key_for(_key_data(values))
    except _NoDigest:
        return None


def joined(*keys: str | None) -> str | None:
    """Combine several keys into one. The result is None if any of them is."""
    return key_for(keys) if all(keys) else None
