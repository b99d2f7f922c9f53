"""A parser for GGUF headers. The `gguf` package's own checks no sizes, and needs a gigabyte for a tokenizer."""

import mmap
import struct
from dataclasses import dataclass
from typing import Any

from ..errors import Damaged
from ..support import limits

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    type: int
    offset: int


class Header:
    """A parsed GGUF header. Every count and size is checked before the data that it describes is read."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.end, self._count = data, 4, 0
        if self._number("I") not in (2, 3):
            raise ValueError("it is not a little-endian GGUF file of version 2 or 3")
        tensors, fields = self._number("Q"), self._number("Q")
        limits.check_count(max(tensors, fields))
        self.fields = {self._text(): self._values(self._number("I"), 1)[0] for _ in range(fields)}
        self.entries = {self._text(): self._entry() for _ in range(tensors)}
        if (len(self.fields), len(self.entries)) != (fields, tensors):
            raise Damaged("its header is damaged (a name occurs twice)")
        alignment = self.fields.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & alignment - 1:
            raise Damaged("its header is damaged (the alignment is not a power of two)")
        self.start = self.end + -self.end % alignment
        """The offset in the file at which the tensor data starts."""

    def _take(self, size: int) -> bytes:
        self.end += size
        if self.end > len(self._data):
            raise Damaged("it is cut off, or its header is damaged")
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
        raise Damaged("its header is damaged")

    def _entry(self) -> TensorInfo:
        sides = [self._number("Q") for _ in range(min(self._number("I"), limits.DIMENSIONS + 1))]
        limits.check_shape("a tensor", sides)
        return TensorInfo(tuple(reversed(sides)), self._number("I"), self._number("Q"))
