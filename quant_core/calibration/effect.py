"""Tell the allocator which formats suit each layer, and how much noise each would add to the model's output."""

import functools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from ..backends import PackedBackend
from ..errors import QuantError, some
from ..families import TEXT_ENCODER
from ..planning import Layer, Rule
from ..planning.allocation import Choice, LayerChoices
from ..planning.formats import W3A8, typical_noise
from ..planning.plan import KEEP
from ..registry import method_options
from ..solvers.balancing import SCALE_DTYPE, expected_gain
from ..solvers.hessians import Hessian, UnusableStatistics, regularized
from ..support.devices import on_device_or_cpu
from .record import SAMPLE_ROWS, Calibration
from .trials import rounding_noise

_LARGEST_BATCH = 64
_LEAST_GAIN_FROM_BALANCING = 1.12
"""Half a dB. A layer that would gain less is not tried, since each trial takes a Cholesky factorization."""


def _is_usable(inputs: Hessian, device: torch.device) -> bool:
    try:
        regularized(inputs, device)
    except UnusableStatistics:
        return False
    return True


def safe_choices(layer_choices: LayerChoices, calibration: Calibration, device: torch.device) -> LayerChoices:
    """Remove W3A8 from the layers that have no usable Hessian, since 3 bits lose too much without GPTQ."""

    def has_statistics(name: str) -> bool:
        record = calibration.layers.get(name)
        if record is None or (inputs := record.inputs) is None:
            return False
        if (key := (id(inputs.stored), "usable")) not in calibration.trials:
            calibration.trials[key] = on_device_or_cpu(functools.partial(_is_usable, inputs), device)[0]
        return bool(calibration.trials[key])

    return layer_choices.only(lambda name, choice: choice.rule.method != W3A8.method or has_statistics(name))


def with_balanced_choices(layer_choices: LayerChoices, calibration: Calibration) -> LayerChoices:
    """Add a twin with balanced columns to each choice that can have one, in the layers whose columns are uneven."""
    extended = {}
    for name, choices in layer_choices.choices.items():
        rows = calibration.layers[name].rows
        twins = []
        if rows is not None and expected_gain(rows) >= _LEAST_GAIN_FROM_BALANCING:
            extra_bytes = SCALE_DTYPE.itemsize * rows.shape[1]
            twins = [
                Choice(_with_option(choice.rule, "balance_columns"), choice.size + extra_bytes)
                for choice in choices
                if _has_option(choice.rule, "balance_columns") and choice.rule.is_rotated
            ]
        extended[name] = [*choices, *twins]
    return replace(layer_choices, choices=extended)


def _one_token_layers(calibration: Calibration) -> set[str]:
    """Return the layers that see one token per image, such as modulation. Their token count is the batch size."""
    counts = {name: record.most_tokens for name, record in calibration.layers.items() if record.most_tokens}
    batch, most = min(counts.values(), default=0), max(counts.values(), default=0)
    if batch > 1 and (batch == most or batch > _LARGEST_BATCH):
        return set()
    return {name for name, count in counts.items() if count == batch}


def _has_option(rule: Rule, name: str) -> bool:
    return rule.method != KEEP and any(option.name == name for option in method_options(rule.method))


def _with_option(rule: Rule, name: str) -> Rule:
    """Turn a switch on, if the method has it and the rule does not set it."""
    return replace(rule, options={name: True, **rule.options}, built=None) if _has_option(rule, name) else rule


class Effects:
    """Fills in the effect of each of a layer's choices: its noise, times its measured sensitivity."""

    def __init__(self, calibration: Calibration, names: Iterable[str], device: torch.device) -> None:
        """`names` are the layers to be planned."""
        self._calibration, self._device = calibration, device
        self._is_encoder = calibration.preset == TEXT_ENCODER.name
        self._one_token = set() if self._is_encoder else _one_token_layers(calibration)
        records = {name: record for name in names if (record := calibration.layers[name]).rows is not None}
        self._sensitivities = {name: r.sensitivity / r.probes for name, r in records.items() if r.probes}
        if records and not self._sensitivities:
            raise QuantError(
                "The calibration does not say how much each layer affects the output, which a plan needs. Calibrate "
                "again with measure_effect on (in the library, with probes above 0), or choose each layer's method "
                "yourself with rules. "
                f"{' '.join(calibration.warnings)}".rstrip()
            )
        measured, missed = list(self._sensitivities.values()), []
        for name in (name for name, record in records.items() if not record.probes):
            if self._is_encoder and records[name].inputs:  # It comes after the block whose output is used.
                self._sensitivities[name] = min(measured) / 1000
            else:
                self._sensitivities[name] = statistics.median(measured)
                missed += [name] if records[name].inputs else []
        self.warnings = []
        if missed:
            self.warnings.append(
                f"the effect of {some(missed)} on the output was not measured, so they count as typical layers and "
                "may get too few bits. If the result is poor, give them int8 with a rule."
            )

    def sensitivity(self, name: str) -> float:
        """Return the noise in the model's output per unit of noise in the weight. For a token embedding it is 1."""
        return self._sensitivities.get(name, 1.0)

    def __call__(self, layer: Layer, choices: Sequence[Choice]) -> list[Choice]:
        if layer.name not in self._sensitivities:  # A token embedding, whose sensitivity counts as 1.
            return [replace(choice, effect=typical_noise(choice.rule)) for choice in choices]
        if layer.name in self._one_token:
            # With one token, the time goes into reading the weight, so int8 activations would only add error.
            # ComfyUI's own loader quantizes them anyway, and would then lose far more without the Hadamard rotation.
            rotated = [choice for choice in choices if choice.rule.is_rotated]
            choices = rotated if len(rotated) > 1 else choices
            choices = [replace(choice, rule=_with_option(choice.rule, "float_activations")) for choice in choices]
        return [replace(choice, effect=self._effect(layer, choice.rule)) for choice in choices]

    def _effect(self, layer: Layer, rule: Rule) -> float:
        backend, sensitivity = rule.backend(), self._sensitivities[layer.name]
        if backend is None or not sensitivity:
            return 0.0
        if not isinstance(backend, PackedBackend) or backend.unfit((SAMPLE_ROWS, layer.shape[1])):
            raise QuantError(f"Fit to Memory cannot try {rule.method}. Give it built-in methods only.")
        return sensitivity * rounding_noise(
            self._calibration, layer.name, backend.config, self._device, self._is_encoder
        )
