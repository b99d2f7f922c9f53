"""The reader for GGUF files, whether single or split into parts."""

import functools
import json
import math
import mmap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..comfy_format.encoder_names import TOKENIZERS
from ..dialects.base import json_tensor
from ..dialects.gguf_blocks import block_tensors, from_blocks
from ..errors import Damaged, QuantError, Unreadable
from ..layouts import decode
from ..layouts.gguf import TYPES
from ..support import limits
from ..support.libraries import require
from . import llama_cpp
from .base import Source, is_mapped, map_file, mapped
from .gguf_header import Header, TensorInfo
from .safetensors import MARKER

_PLAIN = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_PLAIN |= {"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
_SHAPE_PREFIX, _MARKER_PREFIX = "comfy.gguf.orig_shape.", "comfy.gguf.quant."
_Stored = tuple[str, Tensor, tuple[int, ...]]
"""A tensor in the file: the name of its type, its data (a row of bytes per row, if quantized), and its shape."""


@functools.lru_cache(maxsize=64)
def _known_type(number: int) -> tuple[str, int, int] | None:
    """Return a type's name, block size and bytes per block. An older `gguf` package lacks MXFP4 and NVFP4."""
    known = {kind.value: (kind.name, *sizes) for kind, sizes in require("gguf").GGML_QUANT_SIZES.items()}
    newest = {code: (kind, TYPES[kind].values, TYPES[kind].size) for code, kind in ((39, "MXFP4"), (40, "NVFP4"))}
    return (known | newest).get(number)


def _stored(file: mmap.mmap, start: int, name: str, entry: TensorInfo, headers_only: bool) -> _Stored:
    if (known := _known_type(entry.type)) is None:
        raise Unreadable(
            f"{name} has GGUF's type number {entry.type}, which the gguf package does not know",
            "Download the model in a type such as Q8_0 or Q4_K",
        )
    (kind, values, size), (*rows, columns) = known, entry.shape or (1,)
    if columns % values and math.prod(entry.shape) % values == 0:  # stable-diffusion.cpp lets blocks run across rows.
        rows, columns = [1], math.prod(entry.shape)
    if columns % values:
        raise Damaged(f"its header is damaged (rows of {columns} values are not whole blocks of {kind})")
    start, count, dtype = (
        start + entry.offset,
        math.prod(rows) * (columns // values * size),
        _PLAIN.get(kind, torch.uint8),
    )
    if count and start + count > len(file):
        raise Damaged("it is cut off")
    if headers_only and not MARKER.search(name):
        flat = torch.empty(count // dtype.itemsize, dtype=dtype, device="meta")
    else:
        flat = mapped(file, start, count, dtype)
    return kind, flat if kind in _PLAIN else flat.view(*rows, columns // values * size), entry.shape


def _read_part(path: Path, headers_only: bool, writable: bool) -> tuple[dict[str, Any], dict[str, _Stored]]:
    mapping = map_file(path, False)
    header = Header(mapping)
    stored = {name: _stored(mapping, header.start, name, entry, headers_only) for name, entry in header.entries.items()}
    limits.check_total(sum(data.nbytes for _, data, _ in stored.values()), len(mapping))
    plain = {name: (kind, data, shape) for name, (kind, data, shape) in stored.items() if kind in _PLAIN and writable}
    if 2 * sum(data.nbytes for _, data, _ in plain.values()) > len(mapping):
        writable_mapping = map_file(path, True)
        stored |= {name: _stored(writable_mapping, header.start, name, header.entries[name], False) for name in plain}
    else:
        stored |= {name: (kind, data.clone(), shape) for name, (kind, data, shape) in plain.items()}
    return header.fields, stored


def _tensors(
    name: str, kind: str, data: Tensor, shape: tuple[int, ...], fixes: llama_cpp.LlamaCppCorrections
) -> dict[str, Tensor]:
    if kind in _PLAIN and name.endswith(TOKENIZERS):  # A tokenizer is unsigned bytes, for which GGUF has no type.
        return {name: data.to(torch.uint8)}
    if kind in _PLAIN:  # A single value, such as a layer's scale, needs no correction.
        return {name: data.view(shape) if data.numel() == 1 else fixes.values(name, data.view(shape))}
    if len(shape) == 2 and name.endswith(".weight"):
        stored = block_tensors(fixes.values(name, data), kind, (shape[0], shape[1]))
        return {name.removesuffix("weight") + key: value for key, value in stored.items()}
    try:  # Only a matrix can stay packed.
        return {name: decode(from_blocks(data, kind, (1, math.prod(shape)))).view(shape)}
    except Unreadable as error:
        raise Unreadable(f"in {name}, {error.args[0]}", *error.args[1:]) from error
    except QuantError:
        raise
    except ValueError as error:
        raise ValueError(f"{name} cannot be decoded: {error}") from error


def _marker(text: Any, shape: tuple[int, ...]) -> Tensor:
    """Convert the `comfy_quant` marker that a fork of ComfyUI-GGUF keeps in the metadata for Q8_CR and Q4_CR."""
    marker = dict(json.loads(text))
    if marker.get("format") == "int8_tensorwise":
        # That fork once marked weights as rotated that were not. Its own loader applies these two tests.
        is_rotated = marker.get("weight_rotated") and shape[-1] % (marker.get("convrot_groupsize") or 256) == 0
        marker |= {"convrot": bool(marker.get("convrot") and is_rotated), "per_row": True}
    return json_tensor(marker)


def _item(make: Callable[[], dict[str, Tensor]], key: str) -> Tensor:
    return make()[key]


def _source(fields: Mapping[str, Any], stored: Mapping[str, _Stored], headers_only: bool, defer: bool) -> Source:
    fixes = llama_cpp.LlamaCppCorrections(fields, {key: shape for key, (_, _, shape) in stored.items()})
    tensors: dict[str, Tensor] = {}
    # Keyed by the id of the meta tensor, because `finish` may still rename keys.
    makers: dict[int, Callable[[], Tensor]] = {}
    for key, (kind, data, stored_shape) in stored.items():
        if (name := fixes.name(key)) is None:
            continue
        # A marked layer may pack two codes per byte, so its original shape must not be applied to them.
        marker = fields.get(_MARKER_PREFIX + key)
        stated = None if marker and kind == "I8" and len(stored_shape) == 2 else fields.get(_SHAPE_PREFIX + key)
        shape = fixes.shape(name, tuple(map(int, stated or stored_shape)))
        limits.check_shape(name, shape)
        if math.prod(shape) != math.prod(stored_shape):
            raise ValueError(f"the original shape {shape} of {name} does not fit its {math.prod(stored_shape)} values")
        make = functools.partial(_tensors, name, kind, data, shape, fixes)
        for part, tensor in make().items():
            is_deferred = defer and tensor.nbytes > limits.MARKER_BYTES and not is_mapped(tensor) and tensor.ndim > 1
            tensors[part] = tensor.to("meta") if is_deferred else tensor
            makers |= {id(tensors[part]): functools.partial(_item, make, part)} if is_deferred else {}
        if marker:
            tensors[name.removesuffix("weight") + "comfy_quant"] = _marker(marker, shape)
    if not headers_only:
        tensors = fixes.tokenizer(fields.get) | tensors
    skipped = (_SHAPE_PREFIX, _MARKER_PREFIX, "general.", "tokenizer.")
    texts = {key: text for key, text in fields.items() if isinstance(text, str) and not key.startswith(skipped)}
    texts |= {key: text for key, text in fields.items() if isinstance(text, str) and key.startswith("general.license")}
    finished = fixes.finish(tensors)
    deferred = {key: makers[id(tensor)] for key, tensor in finished.items() if id(tensor) in makers}
    # `finish` replaced some meta tensors, so it needs their values. Read again without deferring.
    if len(deferred) < len(makers):
        return _source(fields, stored, headers_only, False)
    return Source(finished, texts | fixes.metadata(), deferred=deferred)


def read_gguf(
    path: Path, headers_only: bool, writable: bool = True, later_parts: Sequence[Path] = (), defer: bool = False
) -> Source:
    """Read a GGUF file. Quantized blocks are always mapped read-only.

    With `writable`, other tensors are copies or are copied on write. With `defer`, large tensors that must be
    dequantized or reordered are computed on demand instead of being held in memory.
    """
    fields, stored = _read_part(path, headers_only, writable)
    if fields.get("split.count", 1) not in (0, 1 + len(later_parts)):
        raise Unreadable(
            f"it is one of {fields['split.count']} parts of a split GGUF file",
            "Put them all in one folder, under their own names such as model-00001-of-00003.gguf",
        )
    for part in later_parts:
        if twice := (more := _read_part(part, headers_only, writable)[1]).keys() & stored.keys():
            raise ValueError(f"{min(twice)} is in more than one of its parts")
        stored |= more
    return _source(fields, stored, headers_only, defer)
