"""Estimate the noise that a method would add to one layer's output, by trying it on a sample of the weight's rows.

The rows are quantized with round-to-nearest, and GPTQ's gain over that is derived from the Hessian. The activations are
quantized on the layer's sample of tokens. Both errors are given in one unit: the power of white noise in the weight
that would harm the layer's output as much, as a share of the weight's power.
"""

import contextlib
import functools

import torch
from torch import Tensor

from ..backends import Method
from ..kernels import multiply, rounds_input
from ..layouts import ROTATION, decode, split_pre_scale
from ..packed import Packed
from ..solvers.gptq import share_left
from ..solvers.hessians import EVERY_INPUT, ScaledHessian, UnusableStatistics, regularized
from ..solvers.principal import output_power
from ..support.devices import on_device_or_cpu
from .record import SAMPLE_TOKENS, Calibration, LayerRecord

_JITTER = 0.1


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator("cpu").manual_seed(0), device="cpu")


def _trial_rows(record: LayerRecord) -> Tensor:
    """Return the sample rows. Quantized rows are moved off their grid, or their own format would seem lossless."""
    assert record.rows is not None
    rows = record.rows.float().nan_to_num(0, 0, 0)
    return rows * (1 + _JITTER * _noise(*rows.shape)) if record.layer.is_already_quantized else rows


def _trial_tokens(record: LayerRecord) -> Tensor:
    """Return the sample tokens or, if the calibration has none, normal noise with the layer's covariance."""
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
    """Return the noise from quantizing the activations, which is zero if the device's kernel leaves them in float."""
    device = packed.codes.device
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    if not rounds_input(packed, device, dtype):
        return 0.0
    x = _trial_tokens(record).to(device, dtype)
    errors = multiply(x, packed, None).float() - x.float() @ decode(packed).t()
    return (errors.square().sum(1) / x.float().square().mean(1)).nan_to_num(0, 0).mean()


def _repeats(calibration: Calibration, record: LayerRecord) -> float:
    """Return how often the Hessian may have seen each token. A diffusion model gets the same prompt at every step."""
    assert record.inputs is not None
    is_modulation = record.inputs.samples == EVERY_INPUT or record.most_tokens < SAMPLE_TOKENS
    if is_modulation or not calibration.runs:
        return 1
    return max(1, record.inputs.samples / (calibration.runs * record.most_tokens))


def _share_left_by_gptq(calibration: Calibration, record: LayerRecord, packed: Packed) -> float:
    """Return the share of round-to-nearest's noise that is left after GPTQ. It takes a Cholesky factorization."""
    assert record.inputs is not None
    inputs, tokens, scales = record.inputs, record.tokens, split_pre_scale(packed)[1]
    rotation, device = packed.settings.get(ROTATION, 0), packed.codes.device
    # Layers with the same input share the result, unless each scales that input in its own way.
    key = (id(inputs.stored), rotation, device, None if scales is None else record.layer.name)
    if key not in calibration.trials:
        if scales is not None:
            inputs, tokens = ScaledHessian(inputs, scales), None if tokens is None else tokens * scales.cpu()
        calibration.trials[key] = 1.0
        with contextlib.suppress(UnusableStatistics):
            calibration.trials[key] = share_left(inputs, rotation, device, tokens, _repeats(calibration, record))
    return calibration.trials[key]


def _weight_noise(record: LayerRecord, rows: Tensor, packed: Packed) -> Tensor:
    errors, scales = decode(packed) - rows, split_pre_scale(packed)[1]
    if scales is None:
        return errors.square().sum()
    # The error of a balanced weight is white only before the scales, and there it meets the scaled inputs.
    x = _trial_tokens(record).to(rows.device)
    growth = ((x * scales).square().sum(1) / x.square().sum(1)).nanmean().nan_to_num(1)
    return (errors / scales).square().sum() * growth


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
    noise = _weight_noise(record, rows, packed)
    if record.inputs and method.takes_calibration:
        noise *= _share_left_by_gptq(calibration, record, packed)
    if not weight_only:
        noise += _activation_noise(record, packed)
    return (noise / rows.square().sum()).nan_to_num(0, 0).item()


def rounding_noise(
    calibration: Calibration, name: str, method: Method, device: torch.device, weight_only: bool = False
) -> float:
    """Return the method's noise in the layer. Times the layer's sensitivity, it is the noise in the model's output."""
    if (key := (name, method, device, weight_only)) not in calibration.trials:
        trial = functools.partial(_rounding_noise, calibration, name, method, weight_only)
        calibration.trials[key] = on_device_or_cpu(trial, device)[0]
    return calibration.trials[key]


def measured_noise(record: LayerRecord, source: Tensor, packed: Packed, weight_only: bool) -> tuple[float, float]:
    """Return the power of a quantized layer's output error, and that of its output, for inputs of unit power."""
    assert record.inputs is not None
    noise = output_power(decode(packed) - source, record.inputs).item()
    if not weight_only:
        noise += float(_activation_noise(record, packed))
    return noise, output_power(source, record.inputs).item()
