"""The reader for safetensors files."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from ..errors import Damaged
from ..support import limits
from .base import Source, map_file, mapped

Reader = Callable[[Path], dict[str, Tensor]]
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
MARKER = re.compile(r"(comfy_quant|bitsandbytes__\w+|weight_(shape|format|metadata|gguf|pieces|layout))$")
"""Matches the small tensors that describe a quantized layer."""


def _map(path: Path, writable: bool, wanted: Callable[[str], Any] = lambda key: True) -> dict[str, Tensor]:
    """Map the tensors of a file whose header has been checked. Those that are not wanted become meta tensors."""
    data = map_file(path, writable)
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for key, entry in sorted(json.loads(data[8:start]).items()):
        if key == "__metadata__":
            continue
        (first, last), dtype = entry["data_offsets"], DTYPES[entry["dtype"]]
        if wanted(key):
            tensors[key] = mapped(data, start + first, last - first, dtype).view(entry["shape"])
        else:
            tensors[key] = torch.empty(entry["shape"], dtype=dtype, device="meta")
    return tensors


def read_only(path: Path) -> dict[str, Tensor]:
    """A `Reader` that reserves no memory, whatever the file's size.

    Writing to one of its tensors crashes the process.
    """
    return _map(path, False)


def _checked(path: Path, start: bytes) -> tuple[set[str], dict[str, str]]:
    """Validate the header, and return the dtypes in the file and its metadata."""
    size, header = path.stat().st_size, int.from_bytes(start[:8], "little")
    if size > 8 and start[8:9] != b"{":
        raise ValueError("it is not a safetensors, GGUF or PyTorch file")
    if header > limits.HEADER_BYTES:
        raise ValueError(f"it declares a header of {header} bytes, and the limit is {limits.HEADER_BYTES}")
    try:
        # With framework="pt", safetensors would map the file as writable.
        with safetensors.safe_open(path, framework="np") as file:
            keys, dtypes = list(file.keys()), set()
            limits.check_count(len(keys))
            for key in keys:
                part = file.get_slice(key)
                limits.check_shape(key, part.get_shape())
                if part.get_dtype() not in DTYPES:
                    raise ValueError(f"{key} has the dtype {part.get_dtype()}, which Quant Core does not read")
                dtypes.add(part.get_dtype())
            return dtypes, dict(sorted((file.metadata() or {}).items()))
    except safetensors.SafetensorError as error:
        cut = size < 8 + header or "incomplete" in str(error).lower()
        raise Damaged("it is cut off, or has bytes added" if cut else f"its header is damaged: {error}") from error


def read_safetensors(path: Path, start: bytes, headers_only: bool = False, reader: Reader | None = None) -> Source:
    """With `headers_only`, every tensor but the markers is on the meta device. `reader` may map the file instead."""
    dtypes, metadata = _checked(path, start)
    if headers_only:
        return Source(_map(path, False, MARKER.search), metadata)
    # ComfyUI's reader lets DynamicVRAM read straight from the file, but needs the right extension and no E8M0.
    reader_can_open = path.suffix.lower() in (".safetensors", ".sft") and "F8_E8M0" not in dtypes
    if reader is read_only or (reader is not None and reader_can_open):
        return Source(reader(path), metadata)
    return Source(_map(path, True), metadata)
