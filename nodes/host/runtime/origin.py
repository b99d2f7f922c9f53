"""The origin is all that Quant Core knows about a model besides its weights. It is one attribute of the model."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from quant_core.checkpoints import state
from quant_core.errors import QuantError
from quant_core.sources import open_source
from quant_core.store.digests import SourceFiles
from quant_core.store.entry import Entry

RoundWith = Callable[[str, Sequence[Any], torch.device], Tensor]
"""A function that merges patches into the source's weight of a key, and quantizes the sum on a device."""


@dataclass(frozen=True)
class Origin:
    """Where a model's weights came from, and what has been done to them."""

    paths: Sequence[Path] = ()
    """The files that it was loaded from."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    dtype: torch.dtype | None = None
    """The float type of those files, once that has been read."""
    is_mapped: bool = False
    """Whether its weights are read from a file as they are needed, and so may exceed RAM."""
    lazy_files: SourceFiles | None = None
    """The files that its Linear weights are still in, if it was loaded only to be quantized."""
    merged: frozenset[str] = frozenset()
    """The keys of the tensors that have a patch merged in."""
    calibrated: frozenset[str] = frozenset()
    """The keys of the weights whose codes a calibration chose."""
    entries: tuple[Entry, ...] = ()
    """The entries of the store that hold its weights. They cannot be evicted while this record lives."""
    open_source: Callable[[], RoundWith | None] | None = None
    """Lets a save node quantize the source with a LoRA merged in. It returns None if the source is unreadable."""
    from_source: frozenset[str] = frozenset()
    """The keys of the weights that `open_source` serves."""


def origin_in(paths: Sequence[Path], model: Any, **known: Any) -> Origin:
    """The origin of a model that was just loaded from these files. `known` gives further fields."""
    metadata, is_calibrated = {}, False
    for path in (path for path in paths if path.suffix.lower() in (".safetensors", ".sft")):
        with contextlib.suppress(QuantError):  # It may have been deleted since.
            stored = open_source(path, headers_only=True).metadata
            metadata = state.without_quantization(stored) if len(paths) == 1 else {}
            is_calibrated |= state.read_header(stored).get("calibrated") is True
    # A header says only whether a calibration chose any codes, so that counts for all layers.
    quantized = (key for key, weight in model.named_parameters() if isinstance(weight, QuantizedTensor))
    return replace(Origin(paths, metadata, calibrated=frozenset(quantized if is_calibrated else ())), **known)


def origin_of(patcher: Any) -> Origin:
    """Return the model's origin. For a model from a built-in loader, it is read from that loader's files."""
    if hasattr(patcher.model, "quant_core"):
        return patcher.model.quant_core
    arguments = patcher.cached_patcher_init[1] if patcher.cached_patcher_init else ()
    first = arguments[0] if arguments else None
    paths = [Path(path) for path in (first if isinstance(first, list) else [first]) if isinstance(path, str | Path)]
    return origin_in(paths, patcher.model, is_mapped=patcher.is_dynamic())
