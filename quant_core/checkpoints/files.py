"""Write safetensors files one tensor at a time, strictly from front to back.

NTFS fills the gap before a write with zeros and blocks while it does, so no write may start beyond the file's end.
"""

import json
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from ..comfy_format.guard import HIDDEN
from ..dialects import Dialect
from ..errors import QuantError
from ..sources.safetensors import DTYPES
from ..support.cancel import check_cancel
from . import state
from .parts import part_file

_DTYPES = {dtype: name for name, dtype in DTYPES.items()}
_CHUNK_BYTES = 64 << 20
ALIGNMENT = 64
"""torch aligns its allocations to this. A CPU matmul rounds differently when a mapped weight is not so aligned."""


def table_entry(tensor: Tensor, start: int) -> dict[str, Any]:
    return {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, start + tensor.nbytes]}


def write_tensor(file: IO[bytes], tensor: Tensor) -> None:
    if tensor.numel():
        for piece in tensor.detach().contiguous().reshape(-1).view(torch.uint8).split(_CHUNK_BYTES):
            check_cancel()
            file.write(piece.cpu().numpy().data)


class FileOutline(NamedTuple):
    """The header, table of tensors, total size in bytes and metadata of a file that is yet to be written."""

    head: bytes
    table: dict[str, Any]
    size: int
    metadata: dict[str, str]


def lay_out(
    state_dict: Mapping[str, Tensor], metadata: Mapping[str, str], dialect: Dialect | None = None
) -> FileOutline:
    """Work out a file's header and size from the shapes and dtypes of its tensors, which may be meta tensors."""
    forms, entries = {}, {"format": "pt", **metadata}
    for key, value in state_dict.items():
        check_cancel()
        tensors, described = state.store(key, value, dialect)
        forms.update(
            {name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in tensors.items()}
        )
        entries |= described
    table, size = {}, 0
    # The format allows no gaps, so the tensors whose sizes keep the next one aligned go first.
    for name, form in sorted(forms.items(), key=lambda item: -math.gcd(item[1].nbytes, ALIGNMENT)):
        table[name] = table_entry(form, size)
        size += form.nbytes
    entries = state.finished(list(forms), entries)
    text = json.dumps({"__metadata__": entries, **table}).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    return FileOutline(len(text).to_bytes(8, "little") + text, table, 8 + len(text) + size, entries)


def write_file(
    names: Path | Iterable[Path],
    state_dict: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    final: Callable[[str, Tensor], Tensor] = lambda key, value: value,
    dialect: Dialect | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a state dict under the first of `names` that is free. All of the names are in one folder.

    `final` is called on each item just before it is written, and may return other values of the same shape and dtype.
    Without a `dialect`, each layer is stored in the dialect of its layout.
    """
    head, table, size, _ = lay_out(state_dict, metadata, dialect)
    with (
        part_file(names, size, overwrite) as part,
        tempfile.SpooledTemporaryFile(_CHUNK_BYTES, dir=str(part.path.parent)) as tail,
    ):
        part.file.write(head)
        # Tensors of unaligned sizes belong at the end. They wait in `tail`, and this maps offsets to their places
        # there.
        waiting = {}
        for key, value in state_dict.items():
            # An empty tensor may be a guard's decoy, which has the same name as a hidden real tensor.
            if value.numel():
                value = final(key.removeprefix(HIDDEN), value)
            for name, tensor in state.store(key, value, dialect)[0].items():
                start = table[name]["data_offsets"][0]
                if table_entry(tensor, start) != table[name]:
                    raise QuantError(
                        f"{name} changed its shape or dtype while it was saved. Add LoRAs before quantizing."
                    )
                if len(head) + start == part.file.tell():
                    write_tensor(part.file, tensor)
                elif tensor.numel():
                    waiting[start] = (tail.tell(), tensor.nbytes)
                    write_tensor(tail, tensor)
        for _, (place, length) in sorted(waiting.items()):
            check_cancel()
            tail.seek(place)
            part.file.write(tail.read(length))
    return part.path
