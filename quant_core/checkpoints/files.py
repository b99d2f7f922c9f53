"""Write safetensors files, streaming and atomically."""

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

import torch
from torch import Tensor

from ..dialects import Dialect
from ..errors import QuantError
from ..sources.safetensors import DTYPES
from ..support.cancel import check_cancel
from . import state

_DTYPES = {dtype: name for name, dtype in DTYPES.items()}
_PIECE = 64 << 20
ALIGNMENT = 64
"""torch allocates on such boundaries. A CPU rounds a product differently when a mapped weight lies off them."""


def _lay_out(
    state_dict: Mapping[str, Tensor], metadata: Mapping[str, str], dialect: Dialect | None
) -> tuple[bytes, dict[str, Any], int]:
    """The file's head, the table of tensors in it, and the size of the whole file."""
    forms, entries = {}, {"format": "pt", **metadata}
    for key, value in state_dict.items():
        check_cancel()
        tensors, described = state.store(key, value, dialect)
        forms.update({name: (tensor.dtype, list(tensor.shape), tensor.nbytes) for name, tensor in tensors.items()})
        entries |= described
    table, size = {}, 0
    # The format allows no gaps, so the tensors whose sizes keep the next one aligned go first.
    for name, (dtype, shape, nbytes) in sorted(forms.items(), key=lambda item: -math.gcd(item[1][2], ALIGNMENT)):
        table[name] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": [size, size + nbytes]}
        size += nbytes
    text = json.dumps({"__metadata__": state.finished(list(forms), entries), **table}).encode()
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
    dialect: Dialect | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a state dict under the first free one of `names`, which share a folder.

    `final` is called on each item just before it is written, and may return other values of the same form.
    Without a `dialect`, each layer is stored in that of its layout.
    """
    candidates = iter([names] if isinstance(names, Path) else names)
    first = next(candidates)
    head, table, size = _lay_out(state_dict, metadata, dialect)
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
                    for name, tensor in state.store(key, final(key, value), dialect)[0].items():
                        _write_tensor(file, len(head), table[name], name, tensor)
                file.flush()
                os.fsync(file.fileno())
            return temporary.replace(first) if overwrite else _publish(temporary, itertools.chain([first], candidates))
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        remedy = "Free some disk space" if error.errno == errno.ENOSPC else "Check that the folder can be written to"
        raise QuantError(f"{first.name} was not saved: {error.strerror or error}. {remedy}, and run again.") from error
