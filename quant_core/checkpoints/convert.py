"""Convert a checkpoint file to another dialect, or dequantize it, one tensor at a time."""

import itertools
import json
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..comfy_format.guard import at_layers
from ..comfy_format.identity import ReleasedLoader, identify
from ..dialects import Dialect, compressed_config
from ..dialects.base import dtype_name
from ..dialects.comfyui import COMFYUI
from ..dialects.compressed_tensors import COMPRESSED_TENSORS
from ..errors import QuantError, some
from ..layouts import PRE_SCALE, comfy_format_of, label
from ..layouts.affine import AFFINE
from ..layouts.moves import to_comfyui, to_compressed_tensors
from ..packed import Packed
from ..sources.llama_cpp import ARCHITECTURE
from ..tensor import is_packed, to_float, unwrap, wrap
from . import files, state
from .metadata import carried_over
from .opening import OpenedFile, packed_if_fp8
from .parts import part_file

Progress = Callable[[float], object]
"""A callback that receives the share of the work that is done, from 0 to 1."""


def _for_comfyui(weight: Packed) -> Packed | None:
    if weight.layout not in COMFYUI.layouts:
        return to_comfyui(weight, allow_tradeoffs=True)
    form = comfy_format_of(weight)
    return weight if form and not form.is_misread(weight) else None


@dataclass(frozen=True)
class ConversionTarget:
    """A dialect to convert to, and the function that moves a weight into one of its layouts or returns None."""

    dialect: Dialect
    move: Callable[[Packed], Packed | None]


TARGETS = {
    "comfyui": ConversionTarget(COMFYUI, _for_comfyui),
    "compressed-tensors": ConversionTarget(COMPRESSED_TENSORS, to_compressed_tensors),
}


def _decoded(key: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    values = to_float(weight, torch.float32)
    cast = values.to(dtype)
    if cast is not values and not cast.isfinite().all() and values.isfinite().all():
        raise QuantError(
            f"{key} reaches {values.abs().max().item():.3g}, which {dtype_name(dtype)} cannot hold. Nothing was "
            f"written. Use --dtype {'bfloat16' if dtype == torch.float16 else 'float32'}."
        )
    return cast


def dequantize(opened: OpenedFile, path: Path, dtype: torch.dtype, overwrite: bool, advance: Progress) -> None:
    weights = {key: packed_if_fp8(value) for key, value in opened.tensors.items()}
    forms = {k: torch.empty(w.shape, dtype=dtype, device="meta") if is_packed(w) else w for k, w in weights.items()}

    count, total = itertools.count(1), sum(form.numel() > 0 for form in forms.values())

    def final(key: str, form: Tensor) -> Tensor:
        advance(next(count) / total)
        return _decoded(key, packed_if_fp8(opened.value(key)), dtype) if is_packed(weights[key]) else opened.value(key)

    files.write_file(path, forms, carried_over(opened.metadata), final, overwrite=overwrite)


def _moved(target: ConversionTarget, weight: Tensor) -> Packed | None:
    packed = unwrap(weight)
    moved = target.move(packed)
    return moved if moved is None or moved is packed else replace(moved, method="", options={})


def _on_meta(weight: Packed) -> Packed:
    return weight.to(torch.device("meta"))


def _guarded(
    opened: OpenedFile, forms: dict[str, Tensor], dialect: Dialect, origin: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the file's tensors and header entries, with a guard if ComfyUI's own loader would misread the file."""
    model = identify(forms)
    loader = ReleasedLoader(model, forms, opened.metadata.get(ARCHITECTURE, ""))
    layers = [model.prefix + name for name in model.matrices if not model.component.is_token_table(name)]
    linears = [name for name in layers if f"{name}.weight" in opened.dialects or f"{name}.bias" in forms]
    if dialect is COMFYUI:
        if kind := model.other_kind(forms):
            raise QuantError(
                f"{opened.name} was not converted, because ComfyUI's loader for such a model cannot read quantized "
                f"layers. It looks like {kind}, after converting it with `dequantize`."
            )
        return state.guarded(forms, loader, linears, **origin)
    # ComfyUI's loaders read no other dialect, and a decoy would break the programs that do, so only the header guards.
    plain = (name for name in linears if (key := f"{name}.weight") in state.store(key, forms[key], dialect)[0])
    if model.family and (layer := next(plain, None)):
        return forms, state.header_entry(forms, **origin, guard=[]) | at_layers(model.component, layer).metadata
    return forms, state.header_entry(forms, **origin)


def convert(
    opened: OpenedFile, path: Path, dialect: str, overwrite: bool, advance: Progress, config: Path | None = None
) -> None:
    """Store every quantized layer in the dialect with the same codes and scales, or raise QuantError.

    `config` is the path for compressed-tensors' config.json. Either both files are written, or neither.
    """
    target, forms = TARGETS[dialect], dict(opened.tensors)
    refused: dict[str, list[str]] = {}
    has_integers = False
    for key in opened.dialects:
        if (moved := _moved(target, opened.value(key))) is None:
            weight = unwrap(opened.tensors[key])
            kind = label(weight) + (" with balanced columns" if PRE_SCALE in weight.parts else "")
            refused.setdefault(kind, []).append(key.removesuffix(".weight"))
            has_integers |= (to_compressed_tensors(weight) or weight).layout == AFFINE
        else:
            # The weight is converted again when it is written, so that only one is in memory.
            forms[key] = wrap(_on_meta(moved))
    if refused:
        causes = "; ".join(f"{some(names, 2)} ({kind})" for kind, names in refused.items())
        why = ""
        if target.dialect is COMFYUI and has_integers:
            why = " ComfyUI's int8 always quantizes activations too, so it cannot hold a weight-only layer."
        raise QuantError(
            f"{opened.name} cannot be converted to {dialect} without loss: {dialect} has no format for {causes}.{why} "
            "Load the file as it is with Load Prequantized, or quantize it again with `quantize --requantize`."
        )
    if not opened.dialects:
        raise QuantError(f"{opened.name} has no quantized layer to convert. Quantize it first.")

    count, total = itertools.count(1), sum(form.numel() > 0 for form in forms.values())

    def final(key: str, form: Tensor) -> Tensor:
        advance(next(count) / total)
        moved = _moved(target, opened.value(key)) if key in opened.dialects else None
        return opened.value(key) if moved is None else wrap(moved)

    origin = {name: value for name, value in opened.origin.items() if name in ("source", "calibrated")}
    forms, entries = _guarded(opened, forms, target.dialect, origin)
    metadata = carried_over(opened.metadata) | entries
    with ExitStack() as stack:
        if config:  # The config is written first, but gets its final name only after the model has.
            text = _config_text(files.lay_out(forms, metadata, target.dialect).metadata).encode()
            file = stack.enter_context(part_file(config, len(text), overwrite)).file
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        files.write_file(path, forms, metadata, final, target.dialect, overwrite)


def _config_text(metadata: Mapping[str, str]) -> str:
    return json.dumps({compressed_config.HEADER: json.loads(metadata[compressed_config.HEADER])}, indent=2)
