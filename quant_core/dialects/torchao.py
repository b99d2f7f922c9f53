"""The dialect of torchao's flattened tensors: each part under `_weight_<part>`, and JSON in the header."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..comfy_format.encoder_names import encoder_keys
from ..errors import Unreadable
from ..layouts import with_checked_scales
from ..layouts.moves import to_compressed_tensors
from ..layouts.torchao import DECODERS, TORCHAO, from_parts, to_parts
from ..packed import Packed, shape_of
from .base import UNSTATED_DTYPE, Checkpoint, Dialect, Stored, endings, float_dtype, register_dialect

INDEX = "tensor_names"
_CODES = "_weight_qdata"


def _check_blocks(
    data: Mapping[str, Any], parts: Mapping[str, Tensor], shape: tuple[int, int], by_column: bool
) -> None:
    """Check the scales against the stated block size. The decoders would take missing scales for larger blocks."""
    stated = data.get("block_size")
    if stated is None:
        return
    block = stated if isinstance(stated, list) else [1, stated]
    if any(size < 1 or side % size for side, size in zip(shape, block, strict=True)):
        raise ValueError(f"blocks of {stated} do not fit its shape {shape}")
    counts = [side // size for side, size in zip(shape, block, strict=True)][:: -1 if by_column else 1]
    for name in () if data.get("is_swizzled_scales") else sorted(parts.keys() & {"scale", "zero_point"}):
        sides = list(parts[name].shape)
        if math.prod(sides) != math.prod(counts) or (len(sides) == 2 and sides != counts):
            raise ValueError(f"its {name} of shape {tuple(sides)} does not fit blocks of {stated}")


def _renamed_entries(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """transformers saves some models' tensors under their older names, and leaves the newer ones in the header."""
    if "torchao renamed" not in checkpoint.indexes:
        entries = {own: [name] for name, own in encoder_keys(checkpoint.metadata).items()}
        keys = encoder_keys([key.replace(_CODES, "weight") for key in checkpoint.tensors])
        checkpoint.indexes["torchao renamed"] = {key: entries[own] for key, own in keys.items() if own in entries}
    return checkpoint.indexes["torchao renamed"]


def _entries_for(checkpoint: Checkpoint, key: str) -> list[str]:
    """Find a weight's header entries. The keys may have gained or lost a prefix since the header was written."""
    if key in checkpoint.metadata:
        return [key]
    if not (by_ending := checkpoint.indexes.setdefault("torchao", {})):
        for name in checkpoint.metadata:
            for ending in endings(name):
                by_ending.setdefault(ending, []).append(name)
    found = [*by_ending.get(key, ()), *(name for name in endings(key) if name in checkpoint.metadata)]
    return found or _renamed_entries(checkpoint).get(key, [])


def _read(checkpoint: Checkpoint, prefix: str) -> Packed:
    names = _entries_for(checkpoint, prefix + "weight")
    if len(names) != 1:
        raise ValueError("the header does not describe it, so the file's metadata has been lost")
    description = json.loads(checkpoint.metadata[names[0]])
    kind, data = description["_type"], description["_data"]
    if kind not in DECODERS:
        raise Unreadable(f"it is torchao's {kind}, which Quant Core does not read")
    if isinstance(element := data.get("elem_dtype"), str):  # torch has no dtype for fp6.
        raise Unreadable(f"it is torchao's {element}, which Quant Core does not read")
    parts = {name: checkpoint.take(f"{prefix}_weight_{name}") for name in description["_tensor_data_names"]}
    if parts["qdata"].element_size() != 1:
        raise ValueError(f"its qdata is {parts['qdata'].dtype} where an 8-bit type is needed")
    rows, columns = shape_of(parts["qdata"])
    if kind == "Int4Tensor" or parts["qdata"].dtype == torch.uint8:
        columns *= 2
    stated = data.get("dtype") or data.get("orig_dtype")
    _check_blocks(data, parts, (rows, columns), by_column=kind == "Int4Tensor")
    weight = from_parts(description, parts, (rows, columns), float_dtype(stated["_data"]) if stated else UNSTATED_DTYPE)
    zero = parts.get("zero_point")
    if kind == "Int8Tensor" and zero is not None and not zero.is_meta and zero.any():
        # torchao's own matmul ignores the zero points, so such a weight moves to another layout.
        return to_compressed_tensors(with_checked_scales(weight)) or weight
    return weight


def _write(weight: Packed) -> Stored:
    parts = to_parts(weight)
    description = {"_type": weight.settings["_type"], "_data": weight.settings["_data"], "_tensor_data_names": [*parts]}
    return Stored({f"_weight_{name}": part for name, part in parts.items()}, {"weight": json.dumps(description)})


def _with_index(keys: list[str], entries: dict[str, str]) -> dict[str, str]:
    """Add the entries with which torchao's reader finds every tensor, if any layer is torchao's."""
    weights = [key.removesuffix(_CODES) + "weight" for key in keys if key.endswith(_CODES)]
    if not weights:
        return entries
    # torchao's reader fails on a listed name without a dot, and passes unlisted tensors through.
    plain = [key for key in keys if "._weight_" not in key and "." in key]
    return entries | dict.fromkeys(plain, json.dumps({"_type": "Tensor"})) | {INDEX: json.dumps(weights + plain)}


def own_entries(metadata: Mapping[str, str]) -> set[str]:
    """Return the keys of the header entries that belong to this dialect."""
    if INDEX not in metadata:
        return set()
    return {INDEX} | {key for key, value in metadata.items() if value.startswith('{"_type"')}


register_dialect(
    Dialect("torchao", (TORCHAO,), lambda checkpoint: checkpoint.layers_with(_CODES), _read, _write, _with_index, 70)
)
