"""The `Calibration` that holds a model's statistics, and the check that it belongs to a given model."""

import hashlib
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ..comfy_format.prefixes import without_wrapper
from ..errors import QuantError, format_size, printable_lines, some
from ..layouts import decode_rows
from ..pipeline.loop import NOT_COVERED, InputsOf, WeightOf
from ..pipeline.wording import summarize as summarize
from ..planning import Layer, Plan
from ..solvers.hessians import Hessian, KroneckerHessian
from ..tensor import is_packed, unwrap

SAMPLE_ROWS, SAMPLE_TOKENS = 32, 16
_LAYERS_COMPARED = 16
_LEAST_LIKENESS = 0.8
"""The mean cosine between two models' weights. LoRAs and rounding leave it near 1; unrelated weights near 0."""


def spread(count: int, wanted: int) -> set[int]:
    """Up to `wanted` evenly spaced indices below `count`."""
    return {(2 * index + 1) * count // (2 * wanted) for index in range(wanted)}


def sample_rows(weight: Tensor, shape: tuple[int, int] | None = None) -> Tensor:
    """Evenly spaced rows of a float or quantized weight. `shape` is the one that a LoRA widens it to."""
    if shape is not None and shape[1] != weight.shape[1]:
        return torch.nn.functional.pad(sample_rows(weight), (0, shape[1] - weight.shape[1]))
    index = [row * weight.shape[0] // SAMPLE_ROWS for row in range(SAMPLE_ROWS)]
    if is_packed(weight):
        return decode_rows(unwrap(weight), torch.tensor(index, device=weight.device), torch.bfloat16).cpu()
    values = weight.dequantize() if isinstance(weight, QuantizedTensor) else weight.detach()
    return torch.stack([values[row].to("cpu").to(torch.bfloat16) for row in index])


@dataclass(frozen=True)
class LayerRecord:
    """What a calibration knows about one layer."""

    layer: Layer
    size: int
    """Bytes of the weight if it is left as it is."""
    rows: Tensor | None = None
    """From `sample_rows`. They identify the model, and Fit to Memory tries methods on them. A token table has none."""
    inputs: Hessian | None = None
    sensitivity: float = 0.0
    """Noise in the model's output per unit of noise in this weight, both as shares of power. Summed over probes."""
    probes: int = 0
    tokens: Tensor | None = None
    """A random sample of the inputs, on which Fit to Memory tries the rounding of activations."""
    most_tokens: int = 0
    """The most tokens that the layer had in one call."""
    quantized_bits: float = 0.0
    """The bits per weight, if the layer was already quantized when it was calibrated. Otherwise, or if unknown, 0."""
    is_public: bool = False
    """Whether `inputs` and `tokens` may be shared as they are, since no user's prompt can be read from them."""
    needs_own_loader: bool = False
    """Whether ComfyUI's own loader would misread a file in which this layer is quantized."""
    outputs: Hessian | None = None
    """The Hessian over the layer's outputs, from the gradients of the probes."""

    @property
    def hessian(self) -> Hessian | None:
        """All that the solver can use."""
        return KroneckerHessian(self.inputs, self.outputs) if self.inputs and self.outputs else self.inputs


def blank_record(layer: Layer, weight: Tensor, size: int) -> LayerRecord:
    """Return a record without statistics. A weight that is already quantized is counted at its size in float."""
    rows = None if layer.is_table or not all(layer.shape) else sample_rows(weight, layer.shape)
    if not layer.is_already_quantized:
        return LayerRecord(layer, size, rows)
    count = math.prod(layer.shape)
    return LayerRecord(layer, count * weight.dtype.itemsize, rows, quantized_bits=8 * size / count)


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """The statistics of all layers. It is never changed, since ComfyUI hands the same object to several nodes."""

    layers: Mapping[str, LayerRecord]
    size: int
    """Bytes of the whole model."""
    preset: str = ""
    runs: int = 0
    """The number of prompts or batches that were recorded."""
    warnings: tuple[str, ...] = ()
    origin: str = ""
    """The prompts and the sampling that Auto Quantize made it with, in words."""
    public_twin: "Callable[[], Calibration | None] | None" = None
    """Calibrates the same model on the pack's public prompts, if it is still loaded. That result is what gets saved."""
    is_partial: bool = False
    """The model was never run, so only the layers that were swept have statistics."""
    trials: dict[Any, float] = field(default_factory=dict, init=False)
    """Fit to Memory's results for each layer and method, which do not depend on the budget."""
    known: dict[str, str] = field(default_factory=dict, init=False)
    """The digest, from the file's header. Working it out would read every page of a mapped calibration."""

    @property
    def nbytes(self) -> int:
        samples = [part for record in self.layers.values() for part in (record.rows, record.tokens) if part is not None]
        hessians = [part for record in self.layers.values() for part in (record.inputs, record.outputs) if part]
        shared = {id(hessian.stored): hessian.stored for hessian in hessians}
        return sum(part.nbytes for part in (*samples, *shared.values()))

    def match(self, weights: Mapping[str, Tensor]) -> dict[str, LayerRecord]:
        """The record for each of these Linear weights, given by layer name. Raises if they are another model's.

        Reads only a few rows of a few weights. Prefixes such as `model.diffusion_model.` are ignored on both sides.
        """
        shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
        return self.match_shapes(shapes, lambda name: sample_rows(weights[name]))

    def inputs_for(self, plan: Plan, weight_of: WeightOf) -> InputsOf:
        """Return the function that gives each of the plan's layers its Hessian. Raises if they are another model's."""
        layers = {decision.layer.name: decision.layer for decision in plan.work if not decision.layer.is_table}
        shapes = {name: layer.shape for name, layer in layers.items()}
        records = self.match_shapes(shapes, lambda name: sample_rows(weight_of(layers[name], None), shapes[name]))
        return lambda layer: records[layer.name].hessian or (NOT_COVERED if self.is_partial else None)

    def applied_to(self, blank: "Calibration") -> "Calibration":
        """These statistics with the layers and sample rows of `blank`, which may hold the model in another format."""
        own = blank.layers
        shapes = {name: record.layer.shape for name, record in own.items() if record.rows is not None}
        matched = self.match_shapes(shapes, lambda name: own[name].rows)
        records = {
            name: replace(r, layer=own[name].layer.as_source(), rows=own[name].rows) for name, r in matched.items()
        }
        return replace(blank, layers={**own, **records}, runs=self.runs, warnings=self.warnings)

    def match_shapes(
        self, shapes: Mapping[str, tuple[int, ...]], rows_of: Callable[[str], Tensor | None]
    ) -> dict[str, LayerRecord]:
        """Do what `match` does, given each weight's shape and a function that returns its `sample_rows`."""
        by_name: dict[str, list[LayerRecord]] = {}
        for name, record in self.layers.items():
            by_name.setdefault(without_wrapper(name), []).append(record)
        found, likenesses, compared = {}, [], spread(len(shapes), _LAYERS_COMPARED)
        for index, (name, shape) in enumerate(shapes.items()):
            named = [self.layers[name]] if name in self.layers else by_name.get(without_wrapper(name), [])
            fitting = [record for record in named if record.rows is not None and record.layer.shape == shape]
            if len(fitting) > 1 or (fitting and index in compared):
                cosines = [_cosine(rows_of(name), record.rows) for record in fitting]
                likenesses.append(max(cosines))
                fitting = [fitting[cosines.index(max(cosines))]]
            if fitting:
                found[name] = fitting[0]
        if missing := [name for name in shapes if name not in found]:
            raise _another_model(f"it has no layer with the name and shape of {some(missing)}")
        if likenesses and statistics.fmean(likenesses) < _LEAST_LIKENESS:
            raise _another_model("the layers have the same shapes, but other weights")
        return found

    def digest(self) -> str:
        """Return a hash for cache keys. It reads only the diagonal and two rows of each Hessian."""
        if "digest" in self.known:
            return self.known["digest"]
        digest = hashlib.sha256()
        for name, record in self.layers.items():
            for hessian in filter(None, (record.inputs, record.outputs)):
                stored = hessian.stored
                digest.update(f"{name} {hessian.samples} {stored.shape}".encode())
                for part in (stored.diagonal(dim1=1, dim2=2), stored[:, 0], stored[:, -1]):
                    digest.update(part.numpy().tobytes())
        return digest.hexdigest()

    def __repr__(self) -> str:
        linears = [record for record in self.layers.values() if record.rows is not None]
        seen = [record.inputs for record in linears if record.inputs]
        lines = [
            f"Calibration: {self.runs} run{'' if self.runs == 1 else 's'}, {format_size(self.nbytes)} of statistics",
            f"Layers: {len(seen)} of {len(linears)} saw input, and {sum(r.probes > 0 for r in linears)} have a "
            "measured effect on the output",
        ]
        if seen:
            widest = max(inputs.side for inputs in seen)
            whole = all(len(inputs.stored) == 1 for inputs in seen)
            lines.append(
                f"Statistics: {'complete' if whole else f'in blocks of up to {widest} inputs, to save memory'}"
            )
            lines.append(f"Tokens: {statistics.median_high(inputs.samples for inputs in seen)} in a typical layer")
        return printable_lines([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def _cosine(rows: Any, others: Any) -> float:
    """Return the cosine similarity. NaN counts as a match, so that a damaged weight is reported as damaged."""
    if torch.equal(rows, others):
        return 1.0
    return torch.cosine_similarity(rows.double().flatten(), others.double().flatten(), 0, 1e-30).nan_to_num(1).item()


def _another_model(cause: str) -> QuantError:
    return QuantError(
        f"The calibration was made for another model: {cause}. Calibrate this model, or leave the calibration out."
    )
