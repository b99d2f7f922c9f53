"""Open a checkpoint of any dialect, with its quantized layers packed."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import QuantError
from ..layouts.float8 import DTYPES, FP8
from ..layouts.moves import to_comfyui
from ..packed import Packed, shape_of
from ..sources import Source, open_source
from ..sources.base import is_mapped
from ..sources.safetensors import Reader, read_only
from ..support.devices import CPU
from ..tensor import is_packed, to_float, unwrap, wrap
from . import foreign, state

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class OpenedFile:
    """A checkpoint whose quantized layers have been recognised and turned into packed weights."""

    name: str
    tensors: dict[str, Tensor]
    """A quantized layer has one packed tensor, under `<layer>.weight`."""
    metadata: dict[str, str]
    """The file's metadata, without the entries about quantization."""
    dialects: dict[str, str]
    """The name of each packed weight's dialect, by its key."""
    origin: dict[str, Any] = field(default_factory=dict)
    """The entries of `state.ORIGIN` that the header has."""
    deferred: dict[str, Callable[[], Tensor]] = field(default_factory=dict)
    """A function that reads each weight for which `tensors` holds only a meta tensor."""

    def value(self, key: str) -> Tensor:
        return self.deferred[key]() if key in self.deferred else self.tensors[key]

    def reshaped(self, shapes: Mapping[str, tuple[int, ...]]) -> "OpenedFile":
        def value(key: str) -> Tensor:
            return self.value(key).reshape(shapes[key])

        tensors = self.tensors | {key: self.tensors[key].reshape(shape) for key, shape in shapes.items()}
        deferred = self.deferred | {key: functools.partial(value, key) for key in shapes.keys() & self.deferred.keys()}
        return replace(self, tensors=tensors, deferred=deferred)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Put a file's name in front of any error about it."""
    try:
        yield
    except QuantError as error:
        raise type(error)(f"{name}: {error}") from error


def open_checkpoint(
    location: Location | Mapping[str, Tensor],
    fast: bool = False,
    headers_only: bool = False,
    reader: Reader | None = None,
    between: Callable[[], object] | None = None,
) -> OpenedFile:
    """Open a checkpoint. With `fast`, layers from another program are converted to ComfyUI's layouts where possible.

    `between` is called after each layer. If it is given, a weight that had to be copied is not held in memory, but is
    read again on demand through `OpenedFile.deferred`.
    """
    with CPU:  # The caller may be building its model on the meta device.
        if isinstance(location, Mapping):
            return _open("the state dict", Source(dict(location)), fast, between)
        source = open_source(Path(location), headers_only, reader, defer=between is not None)
        return _open(Path(location).name, source, fast, between)


def _moved(key: str, weight: Tensor) -> Tensor:
    with state.reading(f"layer {key.removesuffix('.weight')}"):
        return wrap(moved) if (moved := to_comfyui(unwrap(weight))) else weight


def _is_copy(weight: Packed) -> bool:
    """Return whether the weight is a copy in RAM and not mapped. fp8 never counts, as its scale must stay readable."""
    large = (tensor for tensor in (weight.codes, *weight.parts.values()) if tensor.nbytes > weight.nbytes // 64)
    return weight.layout != FP8 and not all(map(is_mapped, large))


def _open(name: str, source: Source, fast: bool, between: Callable[[], object] | None) -> OpenedFile:
    deferred: dict[str, Callable[[], Tensor]] = {}
    # This pack's own files are not converted, so that they give the same output as when they were saved.
    is_moved = fast and state.HEADER not in source.metadata

    def read_again(key: str, again: state.ReadAgain) -> Tensor:
        made = {part: make() for part, make in source.deferred.items() if part.startswith(key)}
        with naming(name):
            return _moved(key, again(made)) if is_moved else again(made)

    def keep(key: str, weight: Tensor, again: state.ReadAgain) -> Tensor:
        weight = _moved(key, weight) if is_moved else weight
        if between is None:
            return weight
        between()
        if not _is_copy(unwrap(weight)):
            return weight
        deferred[key] = functools.partial(read_again, key, again)
        return wrap(unwrap(weight).map(lambda part: part.to("meta") if part.ndim else part))

    with naming(name):
        foreign.refuse_other_formats(source.tensors, source.config)
        tensors, dialects = state.read_layers(source.tensors, source.metadata, source.config, keep=keep)
        foreign.refuse_strays(tensors, any(key.endswith("scaled_fp8") for key in source.tensors))
        origin = state.read_origin(source.metadata)
    deferred |= {key: make for key, make in source.deferred.items() if key in tensors and key not in dialects}
    return OpenedFile(name, tensors, state.without_quantization(source.metadata), dialects, origin, deferred)


def packed_if_fp8(weight: Tensor) -> Tensor:
    """Wrap a plain fp8 matrix as a packed weight, so that it stays in fp8 and LoRAs on it are not rounded away."""
    kind = next((kind for kind, dtype in DTYPES.items() if weight.dtype == dtype), None)
    if kind is None or weight.ndim != 2:
        return weight
    parts, settings = {"scale": torch.ones((), device=weight.device)}, {"kind": kind, "full_precision": True}
    return wrap(Packed(FP8, shape_of(weight), torch.bfloat16, weight.view(torch.uint8), parts, settings))


def iter_dequantized(source: Location | Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor of a file, a folder of shards or a state dict. Quantized weights come as float32."""
    for key, tensor in open_checkpoint(source, reader=read_only).tensors.items():
        if is_packed(tensor) or tensor.dtype in DTYPES.values():
            yield key, to_float(tensor, torch.float32)
        else:  # A file's tensor is copied, so that the caller may write to it.
            yield key, tensor if isinstance(source, Mapping) else tensor.clone()
