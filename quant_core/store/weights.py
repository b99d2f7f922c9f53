"""The file format of the store's weights, which are written one at a time and read back memory-mapped.

The files are safetensors, so that ComfyUI can stream from them as from any model. Each weight's tensors are stored as
they are in memory, and its description goes into the entry's record.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ..checkpoints.files import ALIGNMENT, table_entry, write_tensor
from ..checkpoints.parts import part_file
from ..dialects.base import dtype_name, float_dtype
from ..tensor import assemble, is_packed, wrap

_MOST_TENSORS, _ENTRY_BYTES = 2 * 7, 160
"""A packed weight has its codes and at most six parts, each with padding after it. The header lists them all."""


def write_weights(path: Path, count: int, size: int, weights: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Returns what `read_weights` needs besides the tensors. The header comes last, into room that was left for it."""
    header_bytes = -(-(count + 1) * _MOST_TENSORS * _ENTRY_BYTES // ALIGNMENT) * ALIGNMENT
    table: dict[str, Any] = {}
    described = {}
    with part_file(path, size + header_bytes) as part:
        part.file.write((header_bytes - 8).to_bytes(8, "little").ljust(header_bytes, b" "))
        for name, weight in weights:
            tensors = weight.layout_cls.get_plain_tensors(weight) if is_packed(weight) else [weight]
            spec = [weight.params.spec, dtype_name(weight.dtype)] if is_packed(weight) else None
            described[name] = {"first": len(table), "count": len(tensors), "spec": spec}
            for tensor in tensors:
                for stored in (tensor, tensor.new_zeros(-tensor.nbytes % ALIGNMENT // tensor.element_size())):
                    table[str(len(table))] = table_entry(stored, part.file.tell() - header_bytes)
                    write_tensor(part.file, stored)
        part.file.seek(8)
        part.file.write(json.dumps(table, separators=(",", ":")).encode())
    return described


def read_weights(tensors: Mapping[str, Tensor], described: Mapping[str, Any]) -> dict[str, Tensor]:
    weights = {}
    for name, entry in described.items():
        codes, *parts = (tensors[str(entry["first"] + 2 * index)] for index in range(entry["count"]))
        spec = entry["spec"]
        weights[name] = wrap(assemble(codes, parts, spec[0], float_dtype(spec[1]))) if spec else codes
    return weights
