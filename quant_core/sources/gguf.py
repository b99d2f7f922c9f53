"""GGUF files, parsed by the `gguf` package."""

import math
import mmap
import struct
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import limits
from ..dialects.gguf_blocks import block_tensors, from_blocks
from ..layouts import decode
from ..libraries import require
from . import llama_cpp
from .base import Source

_SCALAR_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_STRING, _ARRAY = 8, 9
_SHAPE_PREFIX = "comfy.gguf.orig_shape."


class _Walk:
    """Steps through a header, checking every count and size. The `gguf` package believes them all."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.offset, self.values = data, 4, 0

    def skip(self, size: int) -> None:
        self.offset += size
        if self.offset > len(self.data):
            raise ValueError("it is cut off, or its header is damaged")
        if self.offset > limits.HEADER_BYTES:
            raise ValueError(f"its header is past the limit of {limits.HEADER_BYTES} bytes")

    def number(self, form: str) -> int:
        start = self.offset
        self.skip(struct.calcsize(form))
        return struct.unpack_from("<" + form, self.data, start)[0]

    def value(self, kind: int, count: int = 1, nested: bool = False) -> None:
        self.values += count
        if self.values > limits.METADATA_VALUES:
            raise ValueError(f"its metadata is past the limit of {limits.METADATA_VALUES} values")
        if kind in _SCALAR_SIZES:
            self.skip(_SCALAR_SIZES[kind] * count)
        elif kind == _STRING:
            for _ in range(count):
                self.skip(self.number("Q"))
        elif kind == _ARRAY and not nested:
            self.value(self.number("I"), self.number("Q"), nested=True)
        else:
            raise ValueError("its header is damaged")

    def header(self) -> None:
        if self.number("I") not in (2, 3):
            raise ValueError("it is not a little-endian GGUF file of version 2 or 3")
        tensors, entries = self.number("Q"), self.number("Q")
        limits.check_count(max(tensors, entries))
        for _ in range(entries):
            self.value(_STRING)
            self.value(self.number("I"))
        for _ in range(tensors):
            self.value(_STRING)
            dimensions = min(self.number("I"), limits.DIMENSIONS + 1)
            limits.check_shape("a tensor", [self.number("Q") for _ in range(dimensions)])
            self.skip(4)
            if self.number("Q") > len(self.data):
                raise ValueError("it is cut off")


def _tensors(
    name: str, entry: Any, shape: tuple[int, ...], headers_only: bool, fixes: llama_cpp.Fixes
) -> dict[str, Tensor]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        kind, data = entry.tensor_type.name, torch.from_numpy(entry.data)
    limits.check_shape(name, shape)
    if math.prod(shape) != entry.n_elements:
        raise ValueError(f"the original shape {shape} of {name} does not fit its {entry.n_elements} values")
    data = data.to("meta") if headers_only else data
    if kind == "BF16" or data.dtype != torch.uint8:
        return {name: fixes.values(name, (data.view(torch.bfloat16) if kind == "BF16" else data).reshape(shape))}
    if len(shape) == 2 and name.endswith(".weight"):
        stored = block_tensors(fixes.values(name, data), kind, (shape[0], shape[1]))
        return {name.removesuffix("weight") + key: value for key, value in stored.items()}
    try:  # Only a matrix can stay packed.
        return {name: decode(from_blocks(data, kind, (1, entry.n_elements))).view(shape)}
    except ValueError as error:
        raise ValueError(f"{name} cannot be decoded: {error}") from error


def _open(path: Path, writable: bool) -> Any:
    gguf = require("gguf")

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        def _get_field_parts(self, start: int, kind: int) -> Any:
            """The package makes a memmap for each item of an array, which for a tokenizer takes most of a gigabyte."""
            if kind != _ARRAY:
                return super()._get_field_parts(start, kind)
            data, offset, parts = np.asarray(self.data), start + 12, []
            item, count = struct.unpack_from("<IQ", data.data, start)
            if item == _STRING:
                for _ in range(count):
                    size = struct.unpack_from("<Q", data.data, offset)[0]
                    parts.append(data[offset + 8 : offset + 8 + size])
                    offset += 8 + size
            else:
                parts.append(self._get(offset, self.gguf_scalar_to_np[item], count))
                offset += parts[0].nbytes
            return offset - start, parts, range(len(parts)), [gguf.GGUFValueType(kind), gguf.GGUFValueType(item)]

    # torch has no read-only tensors, but memory is reserved for all of a mapping that is copied on write.
    return Reader(path, "c" if writable else "r")


def read_gguf(path: Path, headers_only: bool, writable: bool = True) -> Source:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        _Walk(data).header()
    require("gguf")
    try:
        reader = _open(path, writable)
        fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("tokenizer.")}
    except (ValueError, KeyError, IndexError, OverflowError) as error:
        cause = "it is cut off" if "reshape" in str(error) or "multiple" in str(error) else "its header is damaged"
        raise ValueError(f"{cause} ({error})") from error
    if fields.get("split.count", 1) not in (0, 1):
        raise ValueError("it is one part of a split GGUF file, which llama-gguf-split can merge")
    limits.check_total(sum(int(entry.n_bytes) for entry in reader.tensors), path.stat().st_size)
    fixes = llama_cpp.Fixes(fields)
    tensors: dict[str, Tensor] = {}
    for entry in reader.tensors:
        stated = fields.get(_SHAPE_PREFIX + entry.name) or reversed(entry.shape.tolist())
        name = fixes.name(entry.name)
        if name is not None:
            tensors |= _tensors(name, entry, fixes.shape(name, tuple(map(int, stated))), headers_only, fixes)
    if not headers_only:
        tensors |= fixes.tokenizer(lambda key: reader.fields[key].contents() if key in reader.fields else None)
    own = (_SHAPE_PREFIX, "general.", "GGUF.")
    return Source(
        fixes.finish(tensors),
        {key: text for key, text in fields.items() if isinstance(text, str) and not key.startswith(own)},
    )
