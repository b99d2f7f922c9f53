"""The table of dialects, and the checkpoint that they read from."""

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
    "it is int8 with scales, but no marker or config.json says whether it was rotated, which its values cannot show",
    "Load it with the node pack that made it and save it again with markers, or quantize the float model",
)
_ONE_VALUE = ScaleSpec()


@dataclass
class Stored:
    """One layer as a file holds it. Tensor names are given without the layer's prefix."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str] = field(default_factory=dict)
    """Header entries, named in the same way."""


@dataclass
class Checkpoint:
    """The tensors that no dialect has claimed yet, and the weights that have been read."""

    tensors: dict[str, Tensor]
    metadata: Mapping[str, str]
    config: Mapping[str, Any] = field(default_factory=dict)
    """The checkpoint's `quantization_config`."""
    indexes: dict[str, Any] = field(default_factory=dict)
    """What a dialect works out once for all of its layers, under its name."""

    def layers_with(self, name: str) -> list[str]:
        """The prefix, with its final dot, of each layer that has a tensor of this name."""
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
            raise ValueError(f"{key} is {tensor.dtype} where one byte a value is needed")
        return tensor.view(torch.uint8).reshape(shape or tensor.shape)

    def take_scale(self, key: str, needed: ScaleSpec = _ONE_VALUE) -> Tensor:
        """For a scale that has to be rearranged. Any other goes into the `Packed` as it is, and is checked there."""
        return needed.checked(key.rpartition(".")[2], self.take(key))

    def take_json(self, key: str) -> dict[str, Any]:
        data = self.take(key)
        if data.numel() > MARKER_BYTES:
            raise ValueError(f"{key} is past the limit of {MARKER_BYTES} bytes for a marker")
        text = bytes(data.flatten().to(torch.uint8).tolist()).rstrip(b"\0")  # It may have been cast with the model.
        if not text:
            raise Damaged(f"{key} holds only zeros, as where a download was never completed")
        try:
            value = json.loads(text)
        except ValueError:
            raise ValueError(f"{key} is not JSON") from None
        if not isinstance(value, dict):
            raise ValueError(f"{key} is not a JSON object")
        return value


@dataclass(frozen=True)
class Dialect:
    name: str
    layouts: tuple[str, ...]
    find: Callable[[Checkpoint], Iterator[str] | list[str]]
    """The prefixes of the layers that are stored in this dialect."""
    read: Callable[[Checkpoint, str], Packed]
    """Claims the layer's tensors. Raises ValueError, KeyError or TypeError if they do not add up."""
    write: Callable[[Packed], Stored]
    finish: Callable[[list[str], dict[str, str]], dict[str, str]] = lambda keys, entries: entries
    """Completes the header entries of a whole file, given all its keys."""
    priority: int = 80
    """Dialects are asked from the lowest number up, and the first may claim keys that a later one also uses."""
    title: Callable[[Checkpoint, str], str] | None = None
    """What an error calls a layer, if the dialect's name may be untrue of it."""


DIALECTS: dict[str, Dialect] = {}
UNSTATED_DTYPE = torch.bfloat16
"""The dtype that a weight presents when its file names none."""


def register_dialect(dialect: Dialect) -> Dialect:
    insert_by_priority(DIALECTS, dialect.name, dialect)
    return dialect


def dialect_for(layout: str) -> Dialect:
    """The dialect that a layout is saved in: the first that lists it, or else the pack's own."""
    return next((dialect for dialect in DIALECTS.values() if layout in dialect.layouts), DIALECTS["quant-core"])


def parents(key: str) -> list[str]:
    """What stands before each of the key's dots."""
    return [key[:index] for index, letter in enumerate(key) if letter == "."]


def endings(key: str) -> list[str]:
    """The key itself, and what stands after each of its dots."""
    return [key, *(key[len(parent) + 1 :] for parent in parents(key))]


def json_tensor(value: Mapping[str, Any], width: int = 0) -> Tensor:
    return torch.tensor(list(json.dumps(value).ljust(width).encode()), dtype=torch.uint8, device="cpu")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def float_dtype(name: str) -> torch.dtype:
    if name not in ("float64", "float32", "bfloat16", "float16"):
        raise ValueError(f"{name!r} is not a dtype to compute in")
    return getattr(torch, name)
