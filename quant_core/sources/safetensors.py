"""safetensors files."""

import re
from collections.abc import Callable
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from .. import limits
from .base import Source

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
MARKER = re.compile(r"(comfy_quant|bitsandbytes__\w+|weight_(shape|format|metadata|gguf|pieces))$")
"""Small tensors that describe a layer."""


def read_safetensors(path: Path, start: bytes, headers_only: bool = False, reader: Reader | None = None) -> Source:
    """With `headers_only`, every tensor but the markers is on the meta device. `reader` may map the file instead."""
    size, header = path.stat().st_size, int.from_bytes(start[:8], "little")
    if size > 8 and start[8:9] != b"{":
        raise ValueError("it is not a safetensors, GGUF or PyTorch file")
    if header > limits.HEADER_BYTES:
        raise ValueError(f"it declares a header of {header} bytes, and the limit is {limits.HEADER_BYTES}")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            keys = list(file.keys())
            limits.check_count(len(keys))
            forms = {}
            for key in keys:
                part = file.get_slice(key)
                limits.check_shape(key, part.get_shape())
                if part.get_dtype() not in DTYPES:
                    raise ValueError(f"{key} has the dtype {part.get_dtype()}, which this release does not read")
                forms[key] = (part.get_shape(), DTYPES[part.get_dtype()])
            # ComfyUI's reader lets DynamicVRAM stream straight from the file, but does not know E8M0.
            if reader is not None and all(dtype != torch.float8_e8m0fnu for _, dtype in forms.values()):
                return Source(reader(path), file.metadata() or {})
            tensors = {
                key: torch.empty(shape, dtype=dtype, device="meta")
                if headers_only and not MARKER.search(key)
                else file.get_tensor(key)
                for key, (shape, dtype) in forms.items()
            }
            return Source(tensors, file.metadata() or {})
    except safetensors.SafetensorError as error:
        cut = size < 8 + header or "incomplete" in str(error).lower()
        raise ValueError("it is cut off, or has bytes added" if cut else f"its header is damaged: {error}") from error
