"""What a method would do to the model's output, if one layer were packed with it.

The layer's sample of rows is rounded to nearest, and GPTQ's gain over that is derived from the Hessian. The result is
run on the layer's sample of tokens. Both roundings, of the weights and of the
activations, are given as the share of white noise in the weight that would harm the layer's output as much.
"""

import contextlib
import functools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..backends import Method, PackedBackend
from ..errors import QuantError, some
from ..families import TEXT_ENCODER
from ..kernels import multiply, rounds_input
from ..layouts import ROTATION, decode
from ..packed import Packed
from ..planning import Layer, Rule
from ..planning.allocation import Choice, LayerChoices
from ..planning.formats import W3A8, typical_noise
from ..planning.plan import KEEP
from ..registry import method_options
from ..solvers.gptq import Hessian, UnusableStatistics, regularized, share_left
from ..solvers.principal import output_power
from ..support.devices import on_device_or_cpu
from .record import SAMPLE_ROWS, SAMPLE_TOKENS, Calibration, LayerRecord

_JITTER = 0.1
_LARGEST_BATCH = 64


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator("cpu").manual_seed(0), device="cpu")


def _trial_rows(record: LayerRecord) -> Tensor:
    """A stand-in's rows lie on a grid already, and the method that put them there would seem to lose nothing."""
    assert record.rows is not None
    rows = record.rows.float().nan_to_num(0, 0, 0)
    return rows * (1 + _JITTER * _noise(*rows.shape)) if record.layer.is_already_quantized else rows


def _trial_tokens(record: LayerRecord) -> Tensor:
    """Where a calibration holds no tokens, they are drawn from a normal distribution with its covariance."""
    if record.tokens is not None:
        return record.tokens.float()
    if record.inputs:
        try:
            root, failed = torch.linalg.cholesky_ex(regularized(record.inputs, torch.device("cpu")))
        except UnusableStatistics:
            pass
        else:
            if not failed.any():
                return (root @ _noise(*root.shape[:2], SAMPLE_TOKENS)).flatten(0, 1).t()
    return _noise(SAMPLE_TOKENS, record.layer.shape[1])


def _activation_noise(record: LayerRecord, packed: Packed) -> Tensor | float:
    """The error from rounding the input, by the kernel of the weight's device: not every device rounds it."""
    device = packed.codes.device
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    if not rounds_input(packed, device, dtype):
        return 0.0
    x = _trial_tokens(record).to(device, dtype)
    errors = multiply(x, packed, None).float() - x.float() @ decode(packed).t()
    return (errors.square().sum(1) / x.float().square().mean(1)).nan_to_num(0, 0).mean()


def _rounding_noise(
    calibration: Calibration, name: str, method: Method, weight_only: bool, device: torch.device
) -> float:
    record = calibration.layers[name]
    rows = _trial_rows(record).to(device)
    if method.requires_calibration:
        method.require_statistics(name, record.inputs)
        assert record.inputs is not None
        errors = decode(method.pack_calibrated(rows, torch.float32, record.inputs)[0]) - rows
        return (output_power(errors, record.inputs) / rows.square().sum()).nan_to_num(0, 0).item()
    packed = method.pack(rows, torch.float32)
    noise, rotation = (decode(packed) - rows).square().sum(), packed.settings.get(ROTATION, 0)
    if record.inputs and method.takes_calibration:
        if (key := (id(record.inputs.stored), rotation, device)) not in calibration.trials:
            calibration.trials[key] = 1.0
            with contextlib.suppress(UnusableStatistics):
                calibration.trials[key] = share_left(record.inputs, rotation, device, record.tokens)
        noise *= calibration.trials[key]
    if not weight_only:
        noise += _activation_noise(record, packed)
    return (noise / rows.square().sum()).nan_to_num(0, 0).item()


def rounding_noise(
    calibration: Calibration, name: str, method: Method, device: torch.device, weight_only: bool = False
) -> float:
    """Times the layer's sensitivity, this is the noise in the model's output as a share of its power."""
    if (key := (name, method, device, weight_only)) not in calibration.trials:
        trial = functools.partial(_rounding_noise, calibration, name, method, weight_only)
        calibration.trials[key] = on_device_or_cpu(trial, device)[0]
    return calibration.trials[key]


def _is_usable(inputs: Hessian, device: torch.device) -> bool:
    try:
        regularized(inputs, device)
    except UnusableStatistics:
        return False
    return True


def safe_choices(menu: LayerChoices, calibration: Calibration, device: torch.device) -> LayerChoices:
    """The menu without 3 bits for the layers that would be rounded without data, which loses too much."""

    def has_statistics(name: str) -> bool:
        record = calibration.layers.get(name)
        if record is None or (inputs := record.inputs) is None:
            return False
        if (key := (id(inputs.stored), "usable")) not in calibration.trials:
            calibration.trials[key] = on_device_or_cpu(functools.partial(_is_usable, inputs), device)[0]
        return bool(calibration.trials[key])

    return menu.only(lambda name, choice: choice.rule.method != W3A8.method or has_statistics(name))


def measured_noise(record: LayerRecord, source: Tensor, packed: Packed, weight_only: bool) -> tuple[float, float]:
    """The power of the error in a finished layer's output, and that of the output, for inputs of unit power."""
    assert record.inputs is not None
    noise = output_power(decode(packed) - source, record.inputs).item()
    if not weight_only:
        noise += float(_activation_noise(record, packed))
    return noise, output_power(source, record.inputs).item()


def _one_token_layers(calibration: Calibration) -> set[str]:
    """The layers that see one token for each picture, such as modulation. The least count is the batch size."""
    counts = {name: record.most_tokens for name, record in calibration.layers.items() if record.most_tokens}
    batch, most = min(counts.values(), default=0), max(counts.values(), default=0)
    if batch > 1 and (batch == most or batch > _LARGEST_BATCH):
        return set()
    return {name for name, count in counts.items() if count == batch}


def _with_float_activations(choice: Choice) -> Choice:
    rule = choice.rule
    if rule.method == KEEP or all(option.name != "float_activations" for option in method_options(rule.method)):
        return choice
    return replace(choice, rule=replace(rule, options={"float_activations": True, **rule.options}, built=None))


class Effects:
    """Weighs a layer's choices for the allocator, by the sensitivities that a calibration measured."""

    def __init__(self, calibration: Calibration, names: Iterable[str], device: torch.device) -> None:
        """`names` are the layers to be planned."""
        self._calibration, self._device = calibration, device
        self._is_encoder = calibration.preset == TEXT_ENCODER.name
        self._one_token = set() if self._is_encoder else _one_token_layers(calibration)
        records = {name: record for name in names if (record := calibration.layers[name]).rows is not None}
        self._sensitivities = {name: r.sensitivity / r.probes for name, r in records.items() if r.probes}
        if records and not self._sensitivities:
            raise QuantError(
                "The calibration holds no measure of the layers' effect on the output. Calibrate again and have it "
                "measured (measure_effect in the Calibrate nodes, probes in the library), or choose the layers "
                "yourself with rules. "
                f"{' '.join(calibration.warnings)}".rstrip()
            )
        measured, missed = list(self._sensitivities.values()), []
        for name in (name for name, record in records.items() if not record.probes):
            if self._is_encoder and records[name].inputs:  # It ran, but past the block whose output is used.
                self._sensitivities[name] = min(measured) / 1000
            else:
                self._sensitivities[name] = statistics.median(measured)
                missed += [name] if records[name].inputs else []
        self.warnings = (
            [f"the effect of {some(missed)} was not measured, and is taken to be the median."] if missed else []
        )

    def sensitivity(self, name: str) -> float:
        """The noise in the model's output for each unit of noise in the weight. A token table's counts as it is."""
        return self._sensitivities.get(name, 1.0)

    def __call__(self, layer: Layer, choices: Sequence[Choice]) -> list[Choice]:
        if layer.name not in self._sensitivities:  # The noise of a token table is taken to reach the output as it is.
            return [replace(choice, effect=typical_noise(choice.rule)) for choice in choices]
        if layer.name in self._one_token:
            # One token takes the time of reading the weight, so rounding it would only add error. A stock loader
            # rounds it all the same, and would lose far more without the rotation.
            rotated = [choice for choice in choices if choice.rule.is_rotated]
            choices = list(map(_with_float_activations, rotated if len(rotated) > 1 else choices))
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
