"""Describes a checkpoint from its headers, as data and as text."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ..checkpoints.opening import OpenedFile, packed_if_fp8
from ..errors import format_size, printable_lines
from ..layouts import label
from ..tensor import is_packed, true_bytes, unwrap


def contents(opened: OpenedFile) -> dict[str, Any]:
    tensors = {key: packed_if_fp8(value) for key, value in opened.tensors.items()}
    layers = [
        {
            "name": key.removesuffix(".weight"),
            "shape": weight.shape,
            "size": weight.nbytes,
            "bits": 8 * weight.nbytes / math.prod(weight.shape),
            "dialect": opened.dialects.get(key, "plain"),
            "method": weight.method or label(weight),
        }
        for key, weight in ((key, unwrap(value)) for key, value in tensors.items() if is_packed(value))
    ]
    size, count = sum(map(true_bytes, tensors.values())), sum(value.numel() for value in tensors.values())
    totals = {"parameters": count, "size": size, "bits": 8 * size / max(1, count)}
    return {
        "name": opened.name,
        **totals,
        **opened.origin,
        "float_tensors": len(tensors) - len(layers),
        "layers": layers,
    }


def _origin_lines(data: Mapping[str, Any]) -> list[str]:
    lines = [f"Written by Quant Core {data['version']}"] if "version" in data else []
    if isinstance(source := data.get("source"), dict):
        digest = f", SHA-256 {source['sha256']}" if "sha256" in source else ""
        lines.append(f"Source: {source.get('name')}{digest}")
    if "calibrated" in data:
        lines.append(f"Calibrated: {'yes' if data['calibrated'] else 'no'}")
    if "oldest_comfyui" in data:
        oldest = data["oldest_comfyui"] or "none is known to; use Load Prequantized"
        lines.append(f"Oldest ComfyUI that opens it without this pack: {oldest}")
    return lines


def as_text(data: Mapping[str, Any]) -> str:
    layers = data["layers"]
    kinds = [f"{layer['dialect']}: {layer['method']}" for layer in layers]
    lines = [
        f"{data['name']}: {data['parameters']:,} weights in {format_size(data['size'])}, {data['bits']:.2f} bits each"
    ]
    lines += [*_origin_lines(data), *(f"{count} layers in {kind}" for kind, count in Counter(kinds).items())]
    lines += [f"{data['float_tensors']} tensors are not quantized", ""]
    width = min(100, max((len(layer["name"]) for layer in layers), default=0))
    lines += [
        f"{layer['name']:<{width}}  {' x '.join(map(str, layer['shape']))}  {kind}, {layer['bits']:.2f} bits"
        for layer, kind in zip(layers, kinds, strict=True)
    ]
    return printable_lines(lines).rstrip()
