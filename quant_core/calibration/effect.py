"""What a method would do to the model's output, if one layer were packed with it."""

import torch

from ..backends import Method
from ..devices import on_device_or_cpu
from ..layouts import decode
from ..solvers.error_feedback import UnusableStatistics, regularized
from .record import Calibration, LayerRecord


def _trial(record: LayerRecord, method: Method, device: torch.device) -> float:
    """Pack the layer's sample of rows. Gives the share of white noise in them that would harm the output as much."""
    assert record.rows is not None
    rows = record.rows.to(device, torch.float32).nan_to_num(0, 0, 0)
    errors = decode(method.pack_calibrated(rows, torch.float32, record.inputs)[0]) - rows
    noise = errors.square().sum()
    if record.inputs:
        try:
            covariance = regularized(record.inputs, device)  # Its diagonal is about 1 on average.
        except UnusableStatistics:
            pass
        else:
            blocks = errors.unflatten(1, (len(covariance), -1)).transpose(0, 1)
            noise = (blocks @ covariance * blocks).sum().abs()
    return (noise / rows.square().sum()).nan_to_num(0).item()


def rounding_noise(calibration: Calibration, name: str, method: Method, device: torch.device) -> float:
    """Times the layer's sensitivity, this is the noise in the model's output as a share of its power."""
    if (name, method) not in calibration.trials:
        record = calibration.layers[name]
        calibration.trials[name, method] = on_device_or_cpu(lambda on: _trial(record, method, on), device)[0]
    return calibration.trials[name, method]
