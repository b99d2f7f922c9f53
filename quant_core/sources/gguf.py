"""GGUF files. The `gguf` package's reader checks no count or size, and needs a gigabyte for a large tokenizer."""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..dialects.gguf_blocks import block_tensors, from_blocks
from ..layouts import decode
from ..support import limits
from ..support.libraries import require
from . import llama_cpp
from .base import Source, map_file, mapped

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PLAIN = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_PLAIN |= {"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
_SHAPE_PREFIX = "comfy.gguf.orig_shape."


@dataclass(frozen=True)
class _Entry:
    shape: tuple[int, ...]
    type: int
    offset: int


class _Header:
    """Checks every count and size before it reads what they describe."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.end, self._count = data, 4, 0
        if self._number("I") not in (2, 3):
            raise ValueError("it is not a little-endian GGUF file of version 2 or 3")
        tensors, fields = self._number("Q"), self._number("Q")
        limits.check_count(max(tensors, fields))
        self.fields = {self._text(): self._values(self._number("I"), 1)[0] for _ in range(fields)}
        self.entries = {self._text(): self._entry() for _ in range(tensors)}
        if (len(self.fields), len(self.entries)) != (fields, tensors):
            raise ValueError("its header is damaged (a name occurs twice)")

    def _take(self, size: int) -> bytes:
        self.end += size
        if self.end > len(self._data):
            raise ValueError("it is cut off, or its header is damaged")
        if self.end > limits.HEADER_BYTES:
            raise ValueError(f"its header is past the limit of {limits.HEADER_BYTES} bytes")
        return self._data[self.end - size : self.end]

    def _number(self, form: str) -> int:
        return int.from_bytes(self._take(struct.calcsize(form)), "little")

    def _text(self) -> str:
        return self._take(self._number("Q")).decode("utf-8", "replace")

    def _values(self, kind: int, count: int, nested: bool = False) -> list[Any]:
        self._count += count
        if self._count > limits.METADATA_VALUES:
            raise ValueError(f"its metadata is past the limit of {limits.METADATA_VALUES} values")
        if kind in _SCALARS:
            form = f"<{count}{_SCALARS[kind]}"
            return list(struct.unpack(form, self._take(struct.calcsize(form))))
        if kind == _STRING:
            return [self._text() for _ in range(count)]
        if kind == _ARRAY and not nested:
            return [self._values(self._number("I"), self._number("Q"), nested=True)]
        raise ValueError("its header is damaged")

    def _entry(self) -> _Entry:
        sides = [self._number("Q") for _ in range(min(self._number("I"), limits.DIMENSIONS + 1))]
        limits.check_shape("a tensor", sides)
        return _Entry(tuple(reversed(sides)), self._number("I"), self._number("Q"))


def _stored(file: mmap.mmap, start: int, entry: _Entry, headers_only: bool) -> tuple[str, Tensor]:
    """The name of the tensor's type, and its values or, with a row for each of its rows, its bytes."""
    gguf = require("gguf")
    kind = gguf.GGMLQuantizationType(entry.type)
    (values, size), (*rows, columns) = gguf.GGML_QUANT_SIZES[kind], entry.shape or (1,)
    if columns % values:
        raise ValueError(f"its header is damaged (rows of {columns} values are not whole blocks of {kind.name})")
    start, count, dtype = (
        start + entry.offset,
        math.prod(rows) * (columns // values * size),
        _PLAIN.get(kind.name, torch.uint8),
    )
    if count and start + count > len(file):
        raise ValueError("it is cut off")
    flat = (
        torch.empty(count // dtype.itemsize, dtype=dtype, device="meta")
        if headers_only
        else mapped(file, start, count, dtype)
    )
    return kind.name, flat if kind.name in _PLAIN else flat.view(*rows, columns // values * size)


def _tensors(name: str, kind: str, data: Tensor, shape: tuple[int, ...], fixes: llama_cpp.Fixes) -> dict[str, Tensor]:
    if kind in _PLAIN:
        return {name: fixes.values(name, data.view(shape))}
    if len(shape) == 2 and name.endswith(".weight"):
        stored = block_tensors(fixes.values(name, data), kind, (shape[0], shape[1]))
        return {name.removesuffix("weight") + key: value for key, value in stored.items()}
    try:  # Only a matrix can stay packed.
        return {name: decode(from_blocks(data, kind, (1, math.prod(shape)))).view(shape)}
    except ValueError as error:
        raise ValueError(f"{name} cannot be decoded: {error}") from error


def read_gguf(path: Path, headers_only: bool, writable: bool = True) -> Source:
    """Quantized blocks are always mapped read-only. With `writable`, float tensors are copies, or copied on write."""
    mapping = map_file(path, False)
    header = _Header(mapping)
    fields, alignment = header.fields, header.fields.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & alignment - 1:
        raise ValueError("its header is damaged (the alignment is not a power of two)")
    if fields.get("split.count", 1) not in (0, 1):
        raise ValueError("it is one part of a split GGUF file, which llama-gguf-split can merge")
    start = header.end + -header.end % alignment
    stored = {name: _stored(mapping, start, entry, headers_only) for name, entry in header.entries.items()}
    limits.check_total(sum(data.nbytes for _, data in stored.values()), len(mapping))
    floats = [name for name, (kind, _) in stored.items() if kind in _PLAIN and writable]
    if 2 * sum(stored[name][1].nbytes for name in floats) > len(mapping):
        own = map_file(path, True)
        stored |= {name: _stored(own, start, header.entries[name], False) for name in floats}
    else:
        stored |= {name: (stored[name][0], stored[name][1].clone()) for name in floats}
    fixes, tensors = llama_cpp.Fixes(fields), dict[str, Tensor]()
    for key, entry in header.entries.items():
        if (name := fixes.name(key)) is None:
            continue
        shape = fixes.shape(name, tuple(map(int, fields.get(_SHAPE_PREFIX + key) or entry.shape)))
        limits.check_shape(name, shape)
        if math.prod(shape) != math.prod(entry.shape):
            raise ValueError(f"the original shape {shape} of {name} does not fit its {math.prod(entry.shape)} values")
        tensors |= _tensors(name, *stored[key], shape, fixes)
    if not headers_only:
        tensors |= fixes.tokenizer(fields.get)
    skipped = (_SHAPE_PREFIX, "general.", "tokenizer.")
    return Source(
        fixes.finish(tensors),
        {key: text for key, text in fields.items() if isinstance(text, str) and not key.startswith(skipped)},
    )
