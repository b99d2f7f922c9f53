"""Open a checkpoint of any dialect, with its quantized layers packed."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..errors import QuantError
from ..layouts.float8 import DTYPES, FP8
from ..layouts.moves import to_comfyui
from ..packed import Packed, shape_of
from ..sources import Source, open_source
from ..sources.safetensors import Reader, read_only
from ..support.devices import CPU
from ..tensor import is_packed, to_float, unwrap, wrap
from . import foreign, state

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Opened:
    name: str
    tensors: dict[str, Tensor]
    """A quantized layer has one packed tensor, under `<layer>.weight`."""
    metadata: dict[str, str]
    """Without the entries about quantization."""
    dialects: dict[str, str]
    """By the key of each packed weight."""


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
) -> Opened:
    """With `fast`, layers from another program move into ComfyUI's layouts where they fit."""
    with CPU:  # The caller may be building its model on the meta device.
        return _open(location, fast, headers_only, reader)


def _open(location: Location | Mapping[str, Tensor], fast: bool, headers_only: bool, reader: Reader | None) -> Opened:
    if isinstance(location, Mapping):
        name, source = "the state dict", Source(dict(location))
    else:
        name, source = Path(location).name, open_source(Path(location), headers_only, reader)
    with naming(name):
        foreign.refuse_other_formats(source.tensors, source.config)
        tensors, dialects = state.read_layers(source.tensors, source.metadata, source.config)
        foreign.refuse_strays(tensors, any(key.endswith("scaled_fp8") for key in source.tensors))
    if fast and state.HEADER not in source.metadata:  # Our own files must give the outputs that they gave before.
        for key in dialects:
            with naming(name), state.reading(f"layer {key.removesuffix('.weight')}"):
                if moved := to_comfyui(unwrap(tensors[key])):
                    tensors[key] = wrap(moved)
    return Opened(name, tensors, state.without_quantization(source.metadata), dialects)


def packed_if_fp8(weight: Tensor) -> Tensor:
    """A matrix in plain fp8 as a packed weight, so that it stays that small and takes LoRAs unrounded."""
    kind = next((kind for kind, dtype in DTYPES.items() if weight.dtype == dtype), None)
    if kind is None or weight.ndim != 2:
        return weight
    parts, settings = {"scale": torch.ones((), device=weight.device)}, {"kind": kind, "full_precision": True}
    return wrap(Packed(FP8, shape_of(weight), torch.bfloat16, weight.view(torch.uint8), parts, settings))


def iter_dequantized(source: Location | Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor of a file, a folder of shards or a state dict. Quantized weights come as float32, one at a time."""
    for key, tensor in open_checkpoint(source, reader=read_only).tensors.items():
        if is_packed(tensor) or tensor.dtype in DTYPES.values():
            yield key, to_float(tensor, torch.float32)
        else:  # A file's tensor is copied, so that the caller may write to it.
            yield key, tensor if isinstance(source, Mapping) else tensor.clone()
