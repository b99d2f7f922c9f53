"""A patcher's time embedder, as plain weights that can be run without loading the model."""

from collections.abc import Mapping, Sequence
from typing import Any

from quant_core.calibration.sweep import Embedder
from quant_core.families import Modulation
from quant_core.support.devices import CPU

from .adapters import Patch, merged
from .model import family_of, root_of
from .tree import Original

Patches = Mapping[str, Sequence[Patch]]


def _modulation_of(patcher: Any) -> Modulation | None:
    """A family's row also serves models that are derived from it, and those may embed the timestep in another way."""
    modulation, network = family_of(patcher).modulation, type(root_of(patcher.model)[0])
    return modulation if modulation and network.__name__ == modulation.network else None


def embedder_patches(patcher: Any, patches: Patches) -> Patches:
    """Those of the patches that change the time embedder."""
    modulation, prefix = _modulation_of(patcher), root_of(patcher.model)[1]
    keys = [prefix + key for key in modulation.embedder_keys] if modulation else []
    return {key: patches[key] for key in keys if patches.get(key)}


def embedder_of(patcher: Any, patches: Patches) -> Embedder | None:
    """The embedder with these patches merged in. None if the model has none that can be swept."""
    if (modulation := _modulation_of(patcher)) is None:
        return None
    (root, prefix), original, tensors = root_of(patcher.model), Original.of(patcher), {}
    present = dict(root.named_parameters())
    for key in (key for key in modulation.embedder_keys if key in present and not present[key].is_meta):
        tensor = original.true_tensor(prefix + key, present[key])
        tensors[key] = merged(prefix + key, tensor, patches.get(prefix + key, []), CPU)
    return Embedder(modulation, tensors) if f"{modulation.time.second}.weight" in tensors else None
