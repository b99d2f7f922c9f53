"""Measures the error of each quantized layer's output, on the inputs that a calibration saw.

GPTQ accepts more error in the weights to get less in the outputs, so only the output error can rank files.
"""

import math

import torch
from torch import Tensor

from ..calibration import Calibration
from ..calibration.record import sample_rows
from ..calibration.trials import measured_noise
from ..comfy_format.components import DIFFUSION_MODEL
from ..pipeline.report import OutputErrors, Report
from ..planning import Layer, Plan
from ..support.devices import on_device_or_cpu
from ..tensor import to_float, unwrap
from .file_plan import FileModel


class OutputMeter:
    """Collects the layers' output errors while a file is written, for the report."""

    def __init__(self, model: FileModel, plan: Plan, calibration: Calibration) -> None:
        own = {d.layer.name: d.layer for d in plan.work if d.layer.name in model.own_names and not d.layer.is_table}
        shapes = {name: layer.shape for name, layer in own.items()}
        self._model, self._calibration = model, calibration
        self._records = calibration.match_shapes(shapes, lambda name: sample_rows(model.weight_of(own[name])))
        self._errors: dict[str, float] = {}
        self._model_noise = 0.0

    def measure(self, layer: Layer, weight: Tensor) -> None:
        record = self._records.get(layer.name)
        if record is None or record.inputs is None:
            return
        weight_only = self._model.identity.component is not DIFFUSION_MODEL

        def powers(device: torch.device) -> tuple[float, float, float]:
            source, packed = to_float(self._model.weight_of(layer), torch.float32, device), unwrap(weight.to(device))
            return *measured_noise(record, source, packed, weight_only), source.square().sum().item()

        (noise, signal, weight_power), _ = on_device_or_cpu(powers, weight.device)
        if signal > 0:  # It is NaN for a layer whose inputs were all zero, or not finite.
            self._errors[layer.name] = math.sqrt(noise / signal)
            self._model_noise += record.sensitivity / max(1, record.probes) * noise / weight_power

    def add_to(self, report: Report) -> None:
        """Add the errors to the report. Float layers count as 0, so every file's mean covers the same layers."""
        if not self._errors:
            return
        report.amend({name: {"output_error": error} for name, error in self._errors.items()})
        count = max(len(self._errors), sum(record.inputs is not None for record in self._calibration.layers.values()))
        mean = math.sqrt(sum(error**2 for error in self._errors.values()) / count)
        worst = max(self._errors, key=self._errors.__getitem__)
        report.output_errors = OutputErrors(mean, self._errors[worst], worst, math.sqrt(self._model_noise) or None)
