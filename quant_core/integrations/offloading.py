"""Stores packed weights for layers that accelerate has offloaded. Its own files hold only plain tensors.

Such a layer's weight is on the meta device, and a hook fetches the values from accelerate's store for each call.
"""

from pathlib import Path
from typing import Any

from torch import Tensor

from ..checkpoints import files, state
from ..checkpoints.opening import open_checkpoint
from ..errors import QuantError
from ..sources.safetensors import read_only
from ..tensor import sized


def is_offloaded(layer: Any) -> bool:
    return hasattr(layer, "_hf_hook") and layer._hf_hook.offload


def _place(layer: Any) -> tuple[Any, str]:
    """accelerate's store, and the key of the layer's weight in it."""
    weights = layer._hf_hook.weights_map
    return weights.dataset, f"{weights.prefix}weight"


def is_stored(layer: Any) -> bool:
    store, key = _place(layer)
    return key in store.all_keys


def stored_weight(layer: Any) -> Tensor:
    return layer._hf_hook.weights_map["weight"]


def store_weight(layer: Any, weight: Tensor) -> None:
    """Make the hook fetch this packed weight. One that is mapped from a file takes no memory of its own."""
    store, key = _place(layer)
    store.state_dict[key] = sized(weight)
    if key not in store.all_keys:
        store.all_keys.append(key)


def on_disk(layer: Any, weight: Tensor) -> Tensor:
    """Write the layer's packed weight into the offload folder, and give it back mapped from there."""
    store, key = _place(layer)
    if store.save_folder is None:
        raise QuantError(
            "The device_map offloads quantized layers to the disk, which needs a folder. Give from_pretrained an "
            "offload_folder."
        )
    path, tensors = Path(store.save_folder) / f"{key}.quant_core.safetensors", {key: weight}
    files.write_file(path, tensors, state.header_entry(tensors), overwrite=True)
    return open_checkpoint(path, reader=read_only).tensors[key]
