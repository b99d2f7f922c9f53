"""Convert between state dicts with packed weights and the flat tensors and metadata of a safetensors file."""

import bisect
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ..comfy_format.guard import HIDDEN
from ..comfy_format.stock_loader import StockLoader
from ..dialects import DIALECTS, Checkpoint, Dialect, comfyui, compressed_config, dialect_for, torchao
from ..dialects.base import dtype_name, float_dtype, parents
from ..errors import Damaged, QuantError, UnavailableError, Unreadable, first_line, some
from ..layers import fitted
from ..layouts import LAYOUTS, with_checked_scales
from ..layouts.bitsandbytes import BNB_INT8
from ..packed import Packed
from ..support.cancel import check_cancel
from ..tensor import is_packed, sized, unwrap, wrap
from ..version import VERSION

HEADER = "quant_core"
FORMAT_VERSION = 1
ORIGIN = ("version", "source", "calibrated", "oldest_comfyui")
"""The header entries that say where the file came from. Any of them may be missing."""
ReadAgain = Callable[[Mapping[str, Tensor]], Tensor]
"""Reads a weight again, given real values for those of its tensors that were meta tensors the first time."""
OnWeightRead = Callable[[str, Tensor, ReadAgain], Tensor]
"""Is called with each weight's key, the weight and its `ReadAgain`, and returns what to hold in the weight's place."""
_PIECE = re.compile(r"(^|\.)piece_\d+$")
_CONTENT_ERRORS = (ValueError, KeyError, TypeError, AttributeError, IndexError, RuntimeError, ArithmeticError, re.error)
_REMEDY = "The file is in a variant of its format that Quant Core does not read. Use the loader that it was made for."
_REMEDY_FOR_DAMAGE = "The file is damaged. Download it again, or quantize the original model."


@contextmanager
def reading(subject: str, kind: str = "") -> Iterator[None]:
    """Turn any error from bad content into a QuantError that names `subject`. `kind` is its apparent format.

    The cause is not chained, because a traceback would print text from the file unescaped.
    """
    try:
        yield
    except Unreadable as error:
        raise QuantError(f"The {subject} cannot be read: {error.sentences()}") from None
    except UnavailableError:
        raise
    except _CONTENT_ERRORS as error:
        cause = str(error).rstrip(".") if type(error) in (ValueError, QuantError, Damaged) else first_line(error)
        if isinstance(error, KeyError):
            cause = f"its description lacks {error}"
        remedy = _REMEDY_FOR_DAMAGE if isinstance(error, Damaged) else _REMEDY
        described = f"{kind} {subject}" if kind else subject
        raise QuantError(f"The {described} cannot be read: {cause}. {remedy}") from None


def store(key: str, value: Tensor, dialect: Dialect | None = None) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and header entries that store one item of a state dict."""
    if not isinstance(value, QuantizedTensor):
        return {key: value}, {}
    if not is_packed(value):
        raise QuantError(f"{key} has the layout {value._layout_cls}, which cannot be saved. Use a built-in method.")
    packed, prefix = unwrap(value), key.removesuffix("weight")
    stored = (dialect or dialect_for(packed.layout)).write(packed)
    tensors = {prefix + name: tensor for name, tensor in stored.tensors.items()}
    return tensors, {prefix + name: text for name, text in stored.metadata.items()}


def finished(keys: list[str], entries: dict[str, str]) -> dict[str, str]:
    """Let each dialect complete the layers' header entries for a file with these keys."""
    for dialect in DIALECTS.values():
        entries = dialect.finish(keys, entries)
    return entries


def header_entry(state_dict: Mapping[str, Tensor], **extra: Any) -> dict[str, str]:
    """Build the `quant_core` header entry, which records each packed layer's method, options and unpacked shape."""
    weights = {key.rpartition(".")[0]: unwrap(value) for key, value in state_dict.items() if is_packed(value)}
    layers = {
        name: {"method": w.method, "options": w.options, "shape": w.shape, "dtype": dtype_name(w.dtype)}
        for name, w in weights.items()
    }
    return {HEADER: json.dumps({"format_version": FORMAT_VERSION, "version": VERSION, **extra, "layers": layers})}


def guarded(
    tensors: Mapping[str, Tensor], loader: StockLoader, linears: Iterable[str], **facts: Any
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a file's tensors and quantization header entries, with a guard if ComfyUI's loader would misread it.

    `facts` are further entries of `ORIGIN`.
    """
    facts["oldest_comfyui"] = loader.oldest_host()
    if loader.opens is not False:
        return dict(tensors), header_entry(tensors, **facts)
    keys = (key for name in linears if (key := f"{name}.weight") in tensors)
    guard = loader.guard(
        next((key.removesuffix(".weight") for key in keys if key in store(key, tensors[key])[0]), None)
    )
    tensors = guard.around(tensors)
    return tensors, header_entry(tensors, **facts, guard=list(guard.decoys)) | guard.metadata


def flatten(state_dict: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    tensors: dict[str, Tensor] = {}
    metadata = {"format": "pt"}
    storages = set()
    for key, value in state_dict.items():
        stored, entries = store(key, value)
        metadata |= entries
        for name, tensor in stored.items():
            tensor = tensor.detach().contiguous()
            if type(tensor) is Tensor:  # Another backend's tensor subclass is left for that backend to flatten.
                storage = tensor.untyped_storage().data_ptr()
                tensor = tensor.clone() if storage in storages else tensor  # safetensors refuses tied tensors.
                storages.add(storage)
            tensors[name] = tensor
    return tensors, finished(list(tensors), metadata) | header_entry(state_dict)


def without_quantization(metadata: Mapping[str, str]) -> dict[str, str]:
    """Return a file's metadata without the entries that describe how its layers were stored."""
    own = {HEADER, comfyui.HEADER, compressed_config.HEADER} | torchao.own_entries(metadata)
    return {key: value for key, value in metadata.items() if key not in own}


def read_header(metadata: Mapping[str, str]) -> dict[str, Any]:
    if HEADER not in metadata:
        return {"layers": {}}
    try:
        header = json.loads(metadata[HEADER])
        newer = header["format_version"] > FORMAT_VERSION
        header["layers"] = {} if newer else dict(header["layers"])
        if "guard" in header and not newer:
            header["guard"] = list(map(str, header["guard"]))
    except _CONTENT_ERRORS as error:
        raise QuantError(
            f"The header entry {HEADER} cannot be read ({first_line(error)}). {_REMEDY_FOR_DAMAGE}"
        ) from error
    if newer:
        raise QuantError(
            f"The file has format version {header['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            "Update Quant Core."
        )
    return header


def _is_shallow_json(value: Any, levels: int) -> bool:
    if isinstance(value, dict):
        return levels > 0 and all(_is_shallow_json(member, levels - 1) for member in value.values())
    return value is None or isinstance(value, str | bool)


def read_origin(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Return the header's entries of `ORIGIN`, without any whose structure no release writes."""
    return {key: value for key, value in read_header(metadata).items() if key in ORIGIN and _is_shallow_json(value, 2)}


def _check(packed: Packed) -> None:
    """Validate a weight. Decoding on the meta device finds mismatched parts without reading the codes."""
    layout = LAYOUTS[packed.layout]
    decoded = layout.decode(packed.to(torch.device("meta")))
    sides = zip(decoded.shape, packed.shape, strict=False)
    if decoded.ndim != len(packed.shape) or not all(0 < need <= have for have, need in sides):
        raise ValueError(f"its tensors decode to {tuple(decoded.shape)}, not {packed.shape}")
    scales = [part for part in (*packed.parts.values(), *layout.byte_scales(packed)) if part.is_floating_point()]
    if not all(scale.is_meta or scale.float().isfinite().all() for scale in scales):
        raise Damaged("one of its scales is not finite (it is NaN or infinity)")
    layout.check(packed)


def _read_layer(dialect: Dialect, checkpoint: Checkpoint, prefix: str, record: Any) -> QuantizedTensor:
    packed = with_checked_scales(dialect.read(checkpoint, prefix))
    _check(packed)
    if record is None:
        return wrap(packed)
    options = dict(record["options"])
    packed = replace(packed, method=str(record["method"]), options=options, dtype=float_dtype(record["dtype"]))
    if packed.layout == BNB_INT8 and "threshold" in options:  # The bitsandbytes dialect does not store the threshold.
        packed = replace(packed, settings={"threshold": float(options["threshold"])})
    shape = tuple(map(int, record["shape"]))
    return fitted(wrap(packed), shape, prefix + "weight")


def _read_again(dialect: Dialect, unread: Checkpoint, prefix: str, record: Any, made: Mapping[str, Tensor]) -> Tensor:
    if "keys" not in unread.indexes:
        unread.indexes["keys"] = sorted(unread.tensors)
    keys = unread.indexes["keys"]
    inside = keys[bisect.bisect_left(keys, prefix) : bisect.bisect_left(keys, prefix + chr(sys.maxunicode))]
    own = {key: made.get(key, unread.tensors[key]) for key in inside}
    with reading(f"layer {prefix.rstrip('.')}", dialect.name):
        return _read_layer(dialect, replace(unread, tensors=own), prefix, record)


def read_layers(
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    config: Mapping[str, Any],
    only_listed: bool = False,
    keep: OnWeightRead | None = None,
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Recognise each layer's dialect, and turn its tensors into one packed weight. Other tensors pass through.

    Also returns each packed weight's dialect. With `only_listed`, layers that the header does not list are not read.
    """
    metadata, header = dict(metadata), read_header(metadata)
    records, listed = header["layers"], set(header["layers"])
    checkpoint, dialects = Checkpoint(dict(tensors), metadata, config), {}
    if "guard" in header:
        metadata.pop(comfyui.HEADER, None)
        for key in header["guard"]:
            if key in tensors and not tensors[key].numel():
                del checkpoint.tensors[key]
    if compressed_config.HEADER in metadata:
        with reading("header"):
            checkpoint.config = dict(json.loads(metadata[compressed_config.HEADER]))
    for dialect in DIALECTS.values():
        with reading("file"):
            prefixes = [p for p in dialect.find(checkpoint) if not only_listed or not listed.isdisjoint(parents(p))]
        unread = replace(checkpoint, tensors=dict(checkpoint.tensors), indexes={}) if keep and prefixes else checkpoint
        for prefix in prefixes:
            check_cancel()
            name, key = prefix.rstrip("."), prefix + "weight"
            record = records.pop(name, None)
            with reading(f"layer {name}", dialect.title(checkpoint, prefix) if dialect.title else dialect.name):
                weight = _read_layer(dialect, checkpoint, prefix, record)
                if key in checkpoint.tensors:
                    raise ValueError("it has a second weight")
            if keep and not _PIECE.search(name):
                weight = keep(key.removeprefix(HIDDEN), weight, partial(_read_again, dialect, unread, prefix, record))
            checkpoint.tensors[key], dialects[key] = weight, dialect.name
    # The caller may pass part of a state dict with the whole file's header, so absent layers are not an error.
    present = {key.rpartition(".")[0] for key in checkpoint.tensors if not key.endswith(".bias")}
    if lost := [name for name in records if name in present]:
        raise QuantError(
            f"The header lists {some(lost)} as quantized, but their scales are missing. Use the file as it was saved."
        )
    found = {key.removeprefix(HIDDEN): name for key, name in dialects.items() if key in checkpoint.tensors}
    return {key.removeprefix(HIDDEN): value for key, value in checkpoint.tensors.items()}, found


def unflatten(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None) -> dict[str, Tensor]:
    """The inverse of `flatten`.

    Other backends may use the same tensor names, so the header says which layers to read.
    """
    read = read_layers(tensors, metadata or {}, {}, only_listed=HEADER in (metadata or {}))[0]
    return {key: sized(value) if is_packed(value) else value for key, value in read.items()}
