"""A calibration, and the check that it belongs to a model."""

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
from ..solvers.gptq import Hessian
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
    """In one call of the layer."""
    quantized_bits: float = 0.0
    """For each weight, if the layer stood in for its float source. 0 if it did not, or if that was not noted."""
    is_public: bool = False
    """Whether `inputs` and `tokens` may be shared as they are, since no user's prompt can be read from them."""
    needs_own_loader: bool = False
    """Whether ComfyUI's own loader would misread a file in which this layer is quantized."""


def blank_record(layer: Layer, weight: Tensor, size: int) -> LayerRecord:
    """A record without statistics, for a weight of `size` bytes. A quantized weight stands in for its float source."""
    rows = None if layer.is_table or not all(layer.shape) else sample_rows(weight, layer.shape)
    if not layer.is_already_quantized:
        return LayerRecord(layer, size, rows)
    count = math.prod(layer.shape)
    return LayerRecord(layer, count * weight.dtype.itemsize, rows, quantized_bits=8 * size / count)


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """Never changed once it is made, since ComfyUI hands the same one to several nodes."""

    layers: Mapping[str, LayerRecord]
    size: int
    """Bytes of the whole model."""
    preset: str = ""
    runs: int = 0
    """Prompts or batches that went in."""
    warnings: tuple[str, ...] = ()
    origin: str = ""
    """The prompts and the sampling that Auto Quantize made it with, in words."""
    public_twin: "Callable[[], Calibration | None] | None" = None
    """Calibrates the same model on prompts that are not private, if that is still possible. It is saved instead."""
    is_partial: bool = False
    """The model was never run, so only the layers that were swept have statistics."""
    trials: dict[Any, float] = field(default_factory=dict, init=False)
    """Fit to Memory's results for each layer and method, which do not depend on the budget."""
    known: dict[str, str] = field(default_factory=dict, init=False)
    """The digest, from the file's header. Working it out would read every page of a mapped calibration."""

    @property
    def nbytes(self) -> int:
        samples = [part for record in self.layers.values() for part in (record.rows, record.tokens) if part is not None]
        shared = {id(record.inputs.stored): record.inputs.stored for record in self.layers.values() if record.inputs}
        return sum(part.nbytes for part in (*samples, *shared.values()))

    def match(self, weights: Mapping[str, Tensor]) -> dict[str, LayerRecord]:
        """The record for each of these Linear weights, given by layer name. Raises if they are another model's.

        Reads only a few rows of a few weights. Prefixes such as `model.diffusion_model.` are ignored on both sides.
        """
        shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
        return self.match_shapes(shapes, lambda name: sample_rows(weights[name]))

    def inputs_for(self, plan: Plan, weight_of: WeightOf) -> InputsOf:
        """What the loop needs to calibrate the plan's layers. Raises if they are another model's."""
        layers = {decision.layer.name: decision.layer for decision in plan.work if not decision.layer.is_table}
        shapes = {name: layer.shape for name, layer in layers.items()}
        records = self.match_shapes(shapes, lambda name: sample_rows(weight_of(layers[name], None), shapes[name]))
        return lambda layer: records[layer.name].inputs or (NOT_COVERED if self.is_partial else None)

    def applied_to(self, blank: "Calibration") -> "Calibration":
        """These statistics with the layers and sample rows of `blank`, which may hold the model in another format."""
        own = blank.layers
        shapes = {name: record.layer.shape for name, record in own.items() if record.rows is not None}
        matched = self.match_shapes(shapes, lambda name: own[name].rows)
        records = {
            name: replace(r, layer=own[name].layer.as_source(), rows=own[name].rows) for name, r in matched.items()
        }
        return replace(blank, layers={**own, **records}, warnings=self.warnings)

    def match_shapes(
        self, shapes: Mapping[str, tuple[int, ...]], rows_of: Callable[[str], Tensor | None]
    ) -> dict[str, LayerRecord]:
        """The same, from each weight's shape and a function that gives its `sample_rows`."""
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
        """Tells calibrations apart for a cache, from three lines of each covariance."""
        if "digest" in self.known:
            return self.known["digest"]
        digest = hashlib.sha256()
        for name, record in self.layers.items():
            if inputs := record.inputs:
                digest.update(f"{name} {inputs.samples} {inputs.stored.shape}".encode())
                for part in (inputs.stored.diagonal(dim1=1, dim2=2), inputs.stored[:, 0], inputs.stored[:, -1]):
                    digest.update(part.numpy().tobytes())
        return digest.hexdigest()

    def __repr__(self) -> str:
        linears = [record for record in self.layers.values() if record.rows is not None]
        seen = [record.inputs for record in linears if record.inputs]
        lines = [
            f"Calibration: {self.runs} run{'s' * (self.runs != 1)}, {format_size(self.nbytes)} of statistics",
            f"Layers: {len(seen)} of {len(linears)} saw input, and {sum(r.probes > 0 for r in linears)} have a "
            "measured effect on the output",
        ]
        if seen:
            widest = max(inputs.side for inputs in seen)
            whole = all(len(inputs.stored) == 1 for inputs in seen)
            lines.append(f"Covariances: {'whole' if whole else f'diagonal blocks of up to {widest} inputs'}")
            lines.append(f"Tokens: {statistics.median_high(inputs.samples for inputs in seen)} in a typical layer")
        return printable_lines([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def _cosine(rows: Any, others: Any) -> float:
    """NaN counts as alike, so that a damaged weight gets its own error."""
    if torch.equal(rows, others):
        return 1.0
    return torch.cosine_similarity(rows.double().flatten(), others.double().flatten(), 0, 1e-30).nan_to_num(1).item()


def _another_model(cause: str) -> QuantError:
    return QuantError(
        f"The calibration was made for another model: {cause}. Calibrate this model, or leave the calibration out."
    )
