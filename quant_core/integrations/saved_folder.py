"""Prepares tensors for `save_pretrained`, and opens the sharded folder that it writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..checkpoints import state
from ..checkpoints.opening import Location, open_checkpoint
from ..checkpoints.saving import with_header
from ..comfy_format.guard import HIDDEN
from ..dialects.base import parents
from ..errors import QuantError
from ..sources import open_source
from ..sources.safetensors import read_only
from ..tensor import is_packed


def flattened(state_dict: Mapping[str, Tensor], with_decoy: bool = False) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The plain tensors and the metadata for the shards.

    A decoy is an empty tensor in the place of the first quantized weight. It stops a loader that would otherwise take
    codes for weights, or start a layer from random values.
    """
    packed = [key for key, value in state_dict.items() if is_packed(value)]
    tensors, entries = with_header(state_dict, [key.removesuffix(".weight") for key in packed])
    if with_decoy and packed and HIDDEN + packed[0] not in tensors:
        decoys = [*state.read_header(entries).get("guard", ()), packed[0]]
        tensors[HIDDEN + packed[0]], tensors[packed[0]] = tensors[packed[0]], torch.empty(0, device="cpu")
        entries |= state.header_entry(tensors, guard=decoys)
    flat, metadata = state.flatten(tensors)
    return flat, metadata | entries


@dataclass(frozen=True)
class SavedFolder:
    """The tensors of a saved folder, sorted into quantized and float ones."""

    packed: dict[str, Tensor]
    """The quantized weights, mapped from their files."""
    floats: dict[str, str]
    """The true key of each tensor that is not quantized, by its key in the files."""
    parts: dict[str, str]
    """For each other key in the files, the key of the weight that it is part of. A decoy counts as the first's."""


def open_folder(shards: Sequence[Location] | None) -> SavedFolder:
    if not shards:
        raise QuantError(
            "A model that Quant Core has quantized cannot be loaded from a state dict. Give from_pretrained its folder."
        )
    tensors = open_checkpoint(shards[0], reader=read_only).tensors  # Opening one shard opens them all.
    packed = {key: value for key, value in tensors.items() if is_packed(value)}
    if not packed:
        raise QuantError(
            f"{Path(shards[0]).name} holds no quantized weight, although its config.json says so. Fetch the folder "
            "again, or remove quantization_config from config.json."
        )
    stored, floats, parts = open_source(Path(shards[0]), headers_only=True).tensors, {}, {}
    for stored_key in stored:
        key = stored_key.removeprefix(HIDDEN)
        if key in tensors and key not in packed and HIDDEN + stored_key not in stored:
            floats[stored_key] = key
        else:
            owners = (f"{name}.weight" for name in parents(key))
            parts[stored_key] = next((owner for owner in owners if owner in packed), next(iter(packed)))
    return SavedFolder(packed, floats, parts)
