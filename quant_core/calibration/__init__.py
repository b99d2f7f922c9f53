"""Calibration: what each layer's inputs look like, and how much its errors matter to the model's output."""

from .file import load_calibration, save_calibration
from .record import Calibration, LayerRecord
from .recorder import Recorder
from .runs import Recording, calibrate, calibrating

__all__ = [
    "Calibration",
    "LayerRecord",
    "Recorder",
    "Recording",
    "calibrate",
    "calibrating",
    "load_calibration",
    "save_calibration",
]
