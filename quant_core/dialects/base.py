"""The `Dialect` class, the registry of dialects, and the `Checkpoint` that dialects read from."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import Damaged
from ..layouts import ScaleSpec
from ..packed import Packed
from ..registry import insert_by_priority
from ..support.limits import MARKER_BYTES

UNMARKED_INT8 = (
    "it is int8 with scales, but the file has no format marker or config.json that says whether its weights were "
    "rotated, and a wrong guess would ruin the output",
    "Load it with the node pack that made it and save it again in ComfyUI's format, or quantize the original model",
)
_ONE_VALUE = ScaleSpec()


@dataclass
class Stored:
    """One layer as a file holds it. Tensor names are given without the layer's prefix."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str] = field(default_factory=dict)
    """The layer's header entries, also named without its prefix."""


@dataclass
class Checkpoint:
    """A file while it is being read: the tensors that no dialect has claimed yet, and the weights already read."""

    tensors: dict[str, Tensor]
    metadata: Mapping[str, str]
    config: Mapping[str, Any] = field(default_factory=dict)
    """The checkpoint's `quantization_config`."""
    indexes: dict[str, Any] = field(default_factory=dict)
    """A cache for the look-up tables that a dialect builds once for all of its layers."""

    def layers_with(self, name: str) -> list[str]:
        """Return the prefix, with its final dot, of each layer that has a tensor of this name."""
        return [key.removesuffix(name) for key in self.tensors if key == name or key.endswith("." + name)]

    def take(self, key: str, count: int | None = None) -> Tensor:
        """Claim a tensor, which must have `count` elements if that is given."""
        if key not in self.tensors:
            raise ValueError(f"{key} is missing")
        if count is not None and self.tensors[key].numel() != count:
            raise ValueError(f"{key} has {self.tensors[key].numel()} values where {count} are needed")
        return self.tensors.pop(key)

    def take_bytes(self, key: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """Claim a tensor of one-byte values, as uint8."""
        tensor = self.take(key, None if shape is None else math.prod(shape))
        if tensor.element_size() != 1:
            raise ValueError(f"{key} is {tensor.dtype} where an 8-bit type is needed")
        return tensor.view(torch.uint8).reshape(shape or tensor.shape)

    def take_scale(self, key: str, needed: ScaleSpec = _ONE_VALUE) -> Tensor:
        """Claim and validate a scale that the dialect must rearrange.

        `with_checked_scales` validates all others later.
        """
        return needed.checked(key.rpartition(".")[2], self.take(key))

    def take_json(self, key: str) -> dict[str, Any]:
        data = self.take(key)
        if data.numel() > MARKER_BYTES:
            raise ValueError(f"{key} is past the limit of {MARKER_BYTES} bytes for a format marker")
        # A tool may have cast the marker to float along with the model.
        text = bytes(data.flatten().to(torch.uint8).tolist()).rstrip(b"\0")
        if not text:
            raise Damaged(f"{key} holds only zeros, as happens when a download was not completed")
        try:
            value = json.loads(text)
        except ValueError:
            raise ValueError(f"{key} is not JSON") from None
        if not isinstance(value, dict):
            raise ValueError(f"{key} is not a JSON object")
        return value


@dataclass(frozen=True)
class Dialect:
    """One convention for storing quantized layers in a file, with the functions that find, read and write them."""

    name: str
    layouts: tuple[str, ...]
    find: Callable[[Checkpoint], Iterator[str] | list[str]]
    """Gives the prefixes of the layers that are stored in this dialect."""
    read: Callable[[Checkpoint, str], Packed]
    """Claims a layer's tensors and builds its weight. Raises ValueError, KeyError or TypeError if they do not fit."""
    write: Callable[[Packed], Stored]
    finish: Callable[[list[str], dict[str, str]], dict[str, str]] = lambda keys, entries: entries
    """Completes the header entries of a whole file, given all its keys."""
    priority: int = 80
    """Dialects are tried from the lowest number up, so an earlier one may claim keys that a later one also uses."""
    title: Callable[[Checkpoint, str], str] | None = None
    """Names a layer's format in errors, for a dialect that also claims layers that other programs wrote."""


DIALECTS: dict[str, Dialect] = {}
UNSTATED_DTYPE = torch.bfloat16
"""The dtype that a weight reports when its file does not state one."""


def register_dialect(dialect: Dialect) -> Dialect:
    insert_by_priority(DIALECTS, dialect.name, dialect)
    return dialect


def dialect_for(layout: str) -> Dialect:
    """Return the dialect that a layout is saved in: the first that lists it, or else the pack's own."""
    return next((dialect for dialect in DIALECTS.values() if layout in dialect.layouts), DIALECTS["quant-core"])


def parents(key: str) -> list[str]:
    """Return the key's dotted prefixes: "a.b.c" gives "a" and "a.b"."""
    return [key[:index] for index, letter in enumerate(key) if letter == "."]


def endings(key: str) -> list[str]:
    """Return the key and its dotted suffixes: "a.b.c" gives "a.b.c", "b.c" and "c"."""
    return [key, *(key[len(parent) + 1 :] for parent in parents(key))]


def json_tensor(value: Mapping[str, Any], width: int = 0) -> Tensor:
    return torch.tensor(list(json.dumps(value).ljust(width).encode()), dtype=torch.uint8, device="cpu")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def float_dtype(name: str) -> torch.dtype:
    if name not in ("float64", "float32", "bfloat16", "float16"):
        raise ValueError(f"{name!r} is not a supported floating-point dtype")
    return getattr(torch, name)
