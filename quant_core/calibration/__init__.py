"""Calibration: what each layer's inputs look like, and how much its errors matter to the model's output."""

from .file import load_calibration, save_calibration
from .record import Calibration, LayerRecord
from .recorder import Recorder, calibrate

__all__ = ["Calibration", "LayerRecord", "Recorder", "calibrate", "load_calibration", "save_calibration"]
