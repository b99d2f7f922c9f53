"""torchao's flattened tensors: each part under `_weight_<part>`, and a JSON description in the header."""

import json
from collections.abc import Iterable, Mapping

import torch

from ..layouts.torchao import DECODERS, TORCHAO, from_parts, to_parts
from ..packed import Packed, shape_of
from .base import UNSTATED_DTYPE, Checkpoint, Dialect, Stored, float_dtype, register_dialect

INDEX = "tensor_names"
_CODES = "_weight_qdata"


def _read(checkpoint: Checkpoint, prefix: str) -> Packed:
    if prefix + "weight" not in checkpoint.metadata:
        raise ValueError("the header does not describe it, so the file's metadata has been lost")
    description = json.loads(checkpoint.metadata[prefix + "weight"])
    kind, data = description["_type"], description["_data"]
    if kind not in DECODERS:
        raise ValueError(f"torchao's {kind} is not a class that this release reads")
    parts = {name: checkpoint.take(f"{prefix}_weight_{name}") for name in description["_tensor_data_names"]}
    rows, columns = shape_of(parts["qdata"])
    if kind == "Int4Tensor" or parts["qdata"].dtype == torch.uint8:
        columns *= 2
    stated = data.get("dtype") or data.get("orig_dtype")
    return from_parts(description, parts, (rows, columns), float_dtype(stated["_data"]) if stated else UNSTATED_DTYPE)


def _write(weight: Packed) -> Stored:
    parts = to_parts(weight)
    description = {"_type": weight.settings["_type"], "_data": weight.settings["_data"], "_tensor_data_names": [*parts]}
    return Stored({f"_weight_{name}": part for name, part in parts.items()}, {"weight": json.dumps(description)})


def index_entries(keys: Iterable[str]) -> dict[str, str]:
    """The header entries with which torchao's reader finds every tensor; none if no layer is torchao's."""
    keys = list(keys)
    weights = [key.removesuffix(_CODES) + "weight" for key in keys if key.endswith(_CODES)]
    if not weights:
        return {}
    # Its reader fails on a name without a dot, and hands back whatever is not listed.
    plain = [key for key in keys if "._weight_" not in key and "." in key]
    return dict.fromkeys(plain, json.dumps({"_type": "Tensor"})) | {INDEX: json.dumps(weights + plain)}


def own_entries(metadata: Mapping[str, str]) -> set[str]:
    """The header entries that belong to this dialect."""
    if INDEX not in metadata:
        return set()
    return {INDEX} | {key for key, value in metadata.items() if value.startswith('{"_type"')}


register_dialect(Dialect("torchao", (TORCHAO,), lambda checkpoint: checkpoint.layers_with(_CODES), _read, _write))
