"""The library's public names, which `quant_core` re-exports."""

from .backends import BackendConfig, QuantBackend
from .calibration import Calibration, calibrate, calibrating, load_calibration, save_calibration
from .checkpoints.loading import load_prequantized
from .checkpoints.opening import iter_dequantized
from .checkpoints.saving import save_quantized
from .config import MixedQuantizeConfig, QuantizeConfig, estimate_size
from .errors import QuantError
from .fit import fit_to_memory
from .layers import QuantLinear
from .planning.formats import LADDER
from .registry import (
    QUANT_BACKENDS,
    QUANT_METHODS,
    describe_quant_method,
    register_quant_backend,
    register_quant_method,
)

__all__ = [
    "LADDER",
    "QUANT_BACKENDS",
    "QUANT_METHODS",
    "BackendConfig",
    "Calibration",
    "MixedQuantizeConfig",
    "QuantBackend",
    "QuantError",
    "QuantLinear",
    "QuantizeConfig",
    "calibrate",
    "calibrating",
    "describe_quant_method",
    "estimate_size",
    "fit_to_memory",
    "iter_dequantized",
    "load_calibration",
    "load_prequantized",
    "register_quant_backend",
    "register_quant_method",
    "save_calibration",
    "save_quantized",
]
