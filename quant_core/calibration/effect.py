"""What a method would do to the model's output, if one layer were packed with it.

The layer's sample of rows is packed, and run on its sample of tokens. Both roundings, of the weights and of the
activations, are given as the share of white noise in the weight that would harm the layer's output as much.
"""

import contextlib
import functools

import torch
from torch import Tensor

from ..backends import Method
from ..kernels import multiply, rounds_input
from ..layouts import ROTATION, decode
from ..packed import Packed
from ..solvers.error_feedback import Hessian, UnusableStatistics, regularized, share_left
from ..support.devices import on_device_or_cpu
from .record import SAMPLE_TOKENS, Calibration, LayerRecord

_JITTER = 0.1


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator("cpu").manual_seed(0), device="cpu")


def _trial_rows(record: LayerRecord) -> Tensor:
    """A stand-in's rows lie on a grid already, and the method that put them there would seem to lose nothing."""
    assert record.rows is not None
    rows = record.rows.float().nan_to_num(0, 0, 0)
    return rows * (1 + _JITTER * _noise(*rows.shape)) if record.layer.is_stand_in else rows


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


def _weight_noise(errors: Tensor, inputs: Hessian | None) -> Tensor:
    if inputs:
        try:
            covariance = regularized(inputs, errors.device)  # Its diagonal is about 1 on average.
        except UnusableStatistics:
            pass
        else:
            blocks = errors.unflatten(1, (len(covariance), -1)).transpose(0, 1)
            return (blocks @ covariance * blocks).sum().abs()
    return errors.square().sum()


def _activation_noise(record: LayerRecord, packed: Packed) -> Tensor | float:
    """The error from rounding the input, by the kernel of the weight's device: not every device rounds it."""
    device = packed.codes.device
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    if not rounds_input(packed, device, dtype):
        return 0.0
    x = _trial_tokens(record).to(device, dtype)
    errors = multiply(x, packed, None).float() - x.float() @ decode(packed).t()
    return (errors.square().sum(1) / x.float().square().mean(1)).nan_to_num(0, 0).mean()


def _trial(record: LayerRecord, method: Method, weight_only: bool, device: torch.device) -> float:
    rows = _trial_rows(record).to(device)
    packed = method.pack_calibrated(rows, torch.float32, record.inputs)[0]
    noise = _weight_noise(decode(packed) - rows, record.inputs)
    if not weight_only:
        noise += _activation_noise(record, packed)
    return (noise / rows.square().sum()).nan_to_num(0, 0).item()


def rounding_noise(
    calibration: Calibration, name: str, method: Method, device: torch.device, weight_only: bool = False
) -> float:
    """Times the layer's sensitivity, this is the noise in the model's output as a share of its power."""
    key = (name, method, device, weight_only)
    if key not in calibration.trials:
        trial = functools.partial(_trial, calibration.layers[name], method, weight_only)
        calibration.trials[key] = on_device_or_cpu(trial, device)[0]
    return calibration.trials[key]


def _estimate(calibration: Calibration, name: str, method: Method, weight_only: bool, device: torch.device) -> float:
    record = calibration.layers[name]
    rows = _trial_rows(record).to(device)
    packed = method.pack(rows, torch.float32)
    noise, rotation = (decode(packed) - rows).square().sum(), packed.settings.get(ROTATION, 0)
    if record.inputs and method.takes_calibration:
        if (key := (id(record.inputs.stored), rotation, device)) not in calibration.trials:
            calibration.trials[key] = 1.0
            with contextlib.suppress(UnusableStatistics):
                calibration.trials[key] = share_left(record.inputs, rotation, device)
        noise *= calibration.trials[key]
    if not weight_only:
        noise += _activation_noise(record, packed)
    return (noise / rows.square().sum()).nan_to_num(0, 0).item()


def estimated_noise(
    calibration: Calibration, name: str, method: Method, device: torch.device, weight_only: bool = False
) -> float:
    """Close to `rounding_noise` in a fraction of its time: the rows are rounded plainly, and GPTQ's gain is derived."""
    return on_device_or_cpu(functools.partial(_estimate, calibration, name, method, weight_only), device)[0]
