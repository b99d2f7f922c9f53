"""Read and write safetensors files. Writing streams, is atomic, and never replaces a file."""

import errno
import itertools
import json
import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import safetensors
import torch
from torch import Tensor

from . import state
from .cancel import check_cancel
from .dialects import torchao
from .errors import QuantError, first_line

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_PIECE = 64 << 20
ALIGNMENT = 64
"""torch allocates on such boundaries. A CPU rounds a product differently when a mapped weight lies off them."""


def _unreadable(path: Path, error: Exception) -> QuantError:
    return QuantError(
        f"{path.name} cannot be read as a safetensors file ({first_line(error)}). "
        "Check that it is one, and that its download or copy has finished."
    )


def read_header(path: Path) -> tuple[dict[str, str], dict[str, str]]:
    """The name of each tensor's dtype, and the metadata."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            return {key: file.get_slice(key).get_dtype() for key in list(file.keys())}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise _unreadable(path, error) from error


def read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, mapped and not yet read, and the metadata."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            return {key: file.get_tensor(key) for key in list(file.keys())}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise _unreadable(path, error) from error


def _lay_out(state_dict: Mapping[str, Tensor], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, Any], int]:
    """The file's head, the table of tensors in it, and the size of the whole file."""
    forms, entries = {}, {"format": "pt", **metadata}
    for key, value in state_dict.items():
        check_cancel()
        tensors, described = state.store(key, value)
        forms.update({name: (tensor.dtype, list(tensor.shape), tensor.nbytes) for name, tensor in tensors.items()})
        entries |= described
    table, size = {}, 0
    # The format allows no gaps, so the tensors whose sizes keep the next one aligned go first.
    for name, (dtype, shape, nbytes) in sorted(forms.items(), key=lambda item: -math.gcd(item[1][2], ALIGNMENT)):
        table[name] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": [size, size + nbytes]}
        size += nbytes
    text = json.dumps({"__metadata__": entries | torchao.index_entries(forms), **table}).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    return len(text).to_bytes(8, "little") + text, table, 8 + len(text) + size


def _write_tensor(file: BinaryIO, start: int, entry: Mapping[str, Any], name: str, tensor: Tensor) -> None:
    if (_DTYPES[tensor.dtype], list(tensor.shape)) != (entry["dtype"], entry["shape"]):
        raise QuantError(f"{name} changed its shape or dtype while it was saved. Add LoRAs before quantizing.")
    file.seek(start + entry["data_offsets"][0])
    if tensor.numel():
        for piece in tensor.detach().contiguous().reshape(-1).view(torch.uint8).split(_PIECE):
            check_cancel()
            file.write(piece.cpu().numpy().data)


def _publish(temporary: Path, names: Iterator[Path]) -> Path:
    """Give a closed file the first of the names that is free."""
    for path in names:
        try:
            try:
                os.link(temporary, path)  # Unlike a rename on POSIX, this fails if the name is taken.
            except FileExistsError:
                raise
            except OSError:  # FAT and some network drives have no links.
                if path.exists():
                    continue
                temporary.rename(path)
        except FileExistsError:
            continue
        return path
    raise QuantError(f"{path} already exists and was left as it is. Choose another name.")


def write_file(
    names: Path | Iterable[Path],
    state_dict: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    final: Callable[[str, Tensor], Tensor] = lambda key, value: value,
) -> Path:
    """Write a state dict under the first free one of `names`, which share a folder.

    `final` is called on each item just before it is written, and may return other values of the same form.
    """
    candidates = iter([names] if isinstance(names, Path) else names)
    first = next(candidates)
    head, table, size = _lay_out(state_dict, metadata)
    temporary = first.with_name(f".{uuid.uuid4().hex}.part")
    try:
        first.parent.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(first.parent).free
        if free < size:
            raise OSError(errno.ENOSPC, f"it needs {size / 2**20:.0f} MiB and the disk has {free / 2**20:.0f} MiB free")
        try:
            with temporary.open("xb") as file:
                file.write(head)
                for key, value in state_dict.items():
                    for name, tensor in state.store(key, final(key, value))[0].items():
                        _write_tensor(file, len(head), table[name], name, tensor)
                file.flush()
                os.fsync(file.fileno())
            return _publish(temporary, itertools.chain([first], candidates))
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        remedy = "Free some disk space" if error.errno == errno.ENOSPC else "Check that the folder can be written to"
        raise QuantError(f"{first.name} was not saved: {error.strerror or error}. {remedy}, and run again.") from error
