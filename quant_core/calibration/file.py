"""Save and load a calibration as a safetensors file: up to four tensors for each layer, and JSON in the header.

Format 1 has a square `covariance` for each layer, and may lack `digest`, `origin`, `tokens`, `most_tokens` and
`stand_in_bits`. In format 2 that tensor may hold triangles, and a layer may name another whose it shares. In format 3
a layer may have `factors` in its place, and `outputs`, the Hessian over its outputs, with `output_samples`.
"""

import json
import math
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.files import write_file
from ..errors import QuantError, first_line
from ..planning import Layer, Reason
from ..solvers.hessians import Hessian
from ..sources import open_source
from ..sources.safetensors import read_only
from .factors import FactoredHessian
from .privacy import without_prompts
from .record import SAMPLE_ROWS, SAMPLE_TOKENS, Calibration, LayerRecord
from .triangles import hessian_of, stored_shape
from .widths import WIDEST

HEADER = "quant_core_calibration"
VERSION = 3
_FLAGS = ("is_table", "is_fp8", "is_quantized", "width_is_read")
_RECORD_FLAGS = ("is_public", "needs_own_loader")
_REASONS = {reason.value: reason for reason in Reason} | {"": None}


def _written(layer: Layer) -> dict[str, Any]:
    flags = {name: getattr(layer, name) for name in _FLAGS}
    return {"name": layer.name, "shape": layer.shape, "obstacle": layer.skip_reason or "", **flags}


def _read(fields: Mapping[str, Any]) -> Layer:
    outputs, width = map(int, fields["shape"])
    flags: dict[str, Any] = {name: bool(fields.get(name)) for name in _FLAGS}
    reason = _REASONS.get(fields.get("obstacle", ""), Reason.OWN_FORWARD)  # Any reason keeps the layer in float.
    return Layer(str(fields["name"]), (outputs, width), skip_reason=reason, **flags)


def save_calibration(
    calibration: Calibration, path: str | PathLike[str] | Iterable[Path], overwrite: bool = False
) -> Path:
    """Write a file that may be shared, as its prompts cannot be read from it.

    It is written whole or not at all. Of several paths, the first that is free is taken.
    """
    return write_calibration(without_prompts(calibration), path, overwrite)


def write_calibration(
    calibration: Calibration, path: str | PathLike[str] | Iterable[Path], overwrite: bool = False
) -> Path:
    """Write every statistic as it is. Such a file gives its prompts back, so it is only for a local cache."""
    tensors = {}
    layers: list[dict[str, Any]] = []
    owners: dict[int, str] = {}
    for name, record in calibration.layers.items():
        samples = record.inputs.samples if record.inputs else 0
        measured = {"samples": samples, "sensitivity": record.sensitivity, "probes": record.probes}
        measured |= {"most_tokens": record.most_tokens, "stand_in_bits": record.quantized_bits}
        measured |= {flag: getattr(record, flag) for flag in _RECORD_FLAGS}
        layers.append({"layer": _written(record.layer), "size": record.size, **measured})
        if record.rows is not None:
            tensors[f"{name}.rows"] = record.rows
        if record.tokens is not None:
            tensors[f"{name}.tokens"] = record.tokens
        if record.outputs:
            tensors[f"{name}.outputs"], layers[-1]["output_samples"] = record.outputs.stored, record.outputs.samples
        if record.inputs:
            if (owner := owners.setdefault(id(record.inputs.stored), name)) == name:
                kind = "factors" if isinstance(record.inputs, FactoredHessian) else "covariance"
                tensors[f"{name}.{kind}"] = record.inputs.stored
            else:
                layers[-1]["shares"] = owner
    facts = {name: getattr(calibration, name) for name in ("size", "preset", "runs", "warnings", "origin")}
    header = json.dumps({"format_version": VERSION, **facts, "digest": calibration.digest(), "layers": layers})
    names = Path(path) if isinstance(path, str | PathLike) else path
    return write_file(names, tensors, {HEADER: header}, overwrite=overwrite)


def _statistics(owner: str, tensors: Mapping[str, Tensor], samples: int) -> Hessian | None:
    """Return the Hessian of a layer's inputs, or None if its tensor has an impossible shape or dtype."""
    if (factors := tensors.get(f"{owner}.factors")) is not None:
        _, rows, side = factors.shape
        is_sound = 0 < rows <= side <= WIDEST and factors.dtype == torch.float32
        return FactoredHessian(factors, samples) if is_sound else None
    return _checked_hessian(tensors[f"{owner}.covariance"], samples)


def _checked_hessian(stored: Tensor, samples: int) -> Hessian | None:
    blocks, _, _ = stored.shape
    inputs = hessian_of(stored, samples)
    forms = ((blocks, inputs.side, inputs.side), stored_shape(blocks * inputs.side, max(1, inputs.side)))
    return inputs if stored.shape in forms and stored.dtype == torch.float32 else None


def _record(entry: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> LayerRecord:
    layer = _read(entry["layer"])
    outputs, width = layer.shape
    size, samples, probes = (int(entry[name]) for name in ("size", "samples", "probes"))
    sensitivity, rows, inputs = float(entry["sensitivity"]), tensors.get(f"{layer.name}.rows"), None
    tokens = tensors.get(f"{layer.name}.tokens")
    most, bits = int(entry.get("most_tokens", 0)), float(entry.get("stand_in_bits", 0))
    fits = all(0 <= number < math.inf for number in (outputs, width, size, samples, probes, sensitivity, most, bits))
    if tokens is not None:
        fits &= tokens.shape == (SAMPLE_TOKENS, width) and tokens.dtype == torch.bfloat16
    if rows is not None:
        fits &= rows.shape == (SAMPLE_ROWS, width) and rows.dtype == torch.bfloat16
    if samples:
        inputs = _statistics(entry.get("shares", layer.name), tensors, samples)
        fits &= inputs is not None and len(inputs.stored) * inputs.side == width
    over_outputs = None
    if (stored := tensors.get(f"{layer.name}.outputs")) is not None:
        over_outputs = _checked_hessian(stored, int(entry["output_samples"]))
        fits &= over_outputs is not None and over_outputs.samples > 0 and len(stored) * over_outputs.side == outputs
    if not fits:
        raise ValueError(f"the statistics of {layer.name} do not fit that layer")
    flags = {flag: entry.get(flag) is True for flag in _RECORD_FLAGS}
    return LayerRecord(
        layer, size, rows, inputs, sensitivity, probes, tokens, most, bits, outputs=over_outputs, **flags
    )


def load_calibration(path: str | PathLike[str]) -> Calibration:
    """The file is mapped, so a layer's statistics are read only when they are used."""
    source, name = open_source(Path(path), reader=read_only), Path(path).name
    if HEADER not in source.metadata:
        raise QuantError(f"{name} is not a calibration. Choose a file that Save Calibration wrote.")
    try:
        tensors, header = dict(source.tensors), json.loads(source.metadata[HEADER])
        if (version := header["format_version"]) in range(1, VERSION + 1):
            records = [_record(entry, tensors) for entry in header["layers"]]
            facts = int(header["size"]), str(header["preset"]), int(header["runs"]), tuple(map(str, header["warnings"]))
            calibration = Calibration(
                {record.layer.name: record for record in records}, *facts, str(header.get("origin", ""))
            )
            calibration.known.update({"digest": str(header["digest"])} if "digest" in header else {})
            return calibration
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise QuantError(f"The calibration {name} is damaged ({first_line(error)}). Calibrate again.") from error
    raise QuantError(
        f"{name} has calibration format {version}, and this release reads up to {VERSION}. Update Quant Core."
    )
