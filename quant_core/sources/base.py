"""The `Source` that every file reader returns, and helpers for memory-mapping files and reporting their errors."""

import json
import mmap
import struct
import unicodedata
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import Damaged, QuantError, Unreadable
from ..support.limits import HEADER_BYTES

ENDINGS = (".safetensors", ".sft", ".gguf", ".pth")
_READ_ONLY: "weakref.WeakKeyDictionary[mmap.mmap, Path]" = weakref.WeakKeyDictionary()


@dataclass
class Source:
    """The contents of a checkpoint, before any quantized layer has been recognised."""

    tensors: dict[str, Tensor]
    """The tensors are memory-mapped, so their data has not been read yet."""
    metadata: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    """The `quantization_config` of a config.json."""
    deferred: dict[str, Callable[[], Tensor]] = field(default_factory=dict)
    """With `defer`, a function that computes each tensor for which `tensors` holds only a meta tensor."""


def folded(name: str) -> str:
    """Normalize a file name's case and Unicode form, so that names compare as on Windows and macOS."""
    return unicodedata.normalize("NFC", name).casefold()


def located(folder: Path, *parts: str) -> Path:
    """Join the path. If it does not exist, prefer a file whose name differs only in case or Unicode form."""
    path = folder.joinpath(*parts)
    if path.exists() or not path.parent.is_dir():
        return path
    return next((file for file in sorted(path.parent.iterdir()) if folded(file.name) == folded(path.name)), path)


def map_file(path: Path, writable: bool) -> mmap.mmap:
    """Memory-map a file. Windows and Linux both reserve memory for the whole of a writable mapping."""
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY if writable else mmap.ACCESS_READ)
    if not writable:
        _READ_ONLY[mapping] = path
    return mapping


def release_pages(paths: Collection[Path]) -> None:
    """Drop the pages that were read from these files from the process's memory. This does nothing on Windows."""
    for mapping, path in list(_READ_ONLY.items()):
        if path in paths and hasattr(mapping, "madvise"):
            mapping.madvise(mmap.MADV_DONTNEED)


def mapped(data: mmap.mmap, offset: int, size: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Return a flat tensor over `size` bytes of a mapped file.

    It is a copy only if they are misaligned for the dtype.
    """
    if not size:
        return torch.empty(0, dtype=dtype, device="cpu")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        raw = torch.frombuffer(data, dtype=torch.uint8, count=size, offset=offset)
    return (raw.clone() if offset % dtype.itemsize else raw).view(dtype)


def is_mapped(tensor: Tensor) -> bool:
    return not tensor.is_meta and not tensor.untyped_storage().resizable()


@contextmanager
def reading_file(path: Path) -> Iterator[None]:
    """Turn whatever a file's content raises into an error that names the file, with advice that fits the cause."""
    try:
        yield
    except QuantError:
        raise
    except Unreadable as error:
        raise QuantError(f"{path.name} cannot be read: {error.sentences()}") from None
    except (ValueError, TypeError, LookupError, RuntimeError, AttributeError, OSError, struct.error) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)[:400]
        remedy = "Download it again, or choose another file" if isinstance(error, Damaged) else "Choose another file"
        raise QuantError(f"{path.name} cannot be read: {cause}. {remedy}.") from None


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > HEADER_BYTES:
        raise ValueError(f"{path.name} is larger than the limit of {HEADER_BYTES} bytes")
    try:
        value = json.loads(path.read_bytes())  # From bytes, json recognises UTF-16 and byte-order marks.
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{path.name} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path.name} is not a JSON object")
    return value


def refuse_other_content(path: Path) -> bytes:
    """Return the file's first bytes. Raises if the file is what a failed download leaves behind."""
    with path.open("rb") as file:
        start = file.read(512)
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        raise Damaged("it is empty")
    if text.startswith(b"version https://git-lfs"):
        raise Damaged("it is only a Git LFS pointer, a small text file that links to the model")
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<body", b'{"error"')):
        raise Damaged("it is a web page that was saved in place of the model")
    return start
