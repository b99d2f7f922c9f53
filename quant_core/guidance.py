"""What to expect of each method on a device. It imports no method's library, and does no work on a GPU."""

import functools
import importlib.util
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .backends import PackedBackend, QuantBackend
from .devices import lacks_capability, nvidia_capability
from .errors import QuantError
from .kernels.integer import cpu_lacks
from .kernels.torchao import lacks_mslk
from .registry import build_backend, find_method

FAST, EMULATED, UNAVAILABLE, UNKNOWN = "fast", "emulated", "unavailable", "unknown"
_SHAPE = (3072, 3072)


@dataclass(frozen=True)
class Guidance:
    bits: float
    summary: str
    state: str
    """Fast where the device multiplies in the method's own precision; emulated where only memory is saved."""
    advice: str


def _lacks_integers(device: torch.device) -> str | None:
    if device.type == "cpu":
        native = cpu_lacks() is None
    else:
        native = device.type == "cuda" and (torch.version.hip is not None or nvidia_capability(device) >= (7, 5))
    return None if native else "a card of the RTX 20 series or later, or a CPU with integer matrix instructions (VNNI)"


def _lacks_integer_cpu(device: torch.device) -> str | None:
    return None if device.type == "cpu" and cpu_lacks() is None else "to run on a CPU with VNNI"


def _lacks_series(series: int, capability: tuple[int, int], device: torch.device) -> str | None:
    return lacks_capability(device, capability) and f"a card of the RTX {series} series or later"


_FP8 = functools.partial(_lacks_series, 40, (8, 9))
_MICROSCALED = functools.partial(_lacks_series, 50, (10, 0))
FAST_WITH: dict[str, Callable[[torch.device], str | None]] = {
    "comfy_kitchen_int8_w8a8": _lacks_integers,
    "comfy_kitchen_int4_w4a4": _lacks_integers,
    "comfy_kitchen_int3_w3a8": _lacks_integers,
    "comfy_kitchen_int4_w4a8": _lacks_integers,
    "comfy_kitchen_int5_w5a8": _lacks_integers,
    "comfy_kitchen_int6_w6a8": _lacks_integers,
    "torchao_int8_w8a8": _lacks_integers,
    "bitsandbytes_int8": _lacks_integers,
    "torchao_8da4w": _lacks_integer_cpu,
    "comfy_kitchen_fp8_w8a8": _FP8,
    "torchao_fp8_w8a8": _FP8,
    "comfy_kitchen_mxfp8": _MICROSCALED,
    "comfy_kitchen_nvfp4": _MICROSCALED,
    "fouroversix_nvfp4": _MICROSCALED,
    "torchao_mxfp8_w8a8": _MICROSCALED,
    "torchao_mxfp4_w4a4": _MICROSCALED,
    "torchao_nvfp4_w4a4": _MICROSCALED,
    "torchao_int4_w4a16": lacks_mslk,
    "torchao_int4_w4a8": lacks_mslk,
}
"""What a device lacks to run the method natively. Every other built-in method multiplies in float everywhere."""


def _bits(backend: QuantBackend) -> float:
    return 8 * backend.weight_bytes(_SHAPE, torch.bfloat16) / (_SHAPE[0] * _SHAPE[1])


def _judge(name: str, backend: QuantBackend, device: torch.device) -> tuple[str, str]:
    library = getattr(backend, "library", "").partition(".")[0]
    if library and importlib.util.find_spec(library) is None:
        return UNAVAILABLE, f"It needs the {library} package. Install it with ComfyUI's pip."
    try:
        backend.validate_device(device)
    except QuantError as refusal:
        return UNAVAILABLE, str(refusal)
    faster = "comfy_kitchen_int4_w4a8" if _bits(backend) < 6 else "comfy_kitchen_int8_w8a8"
    instead = "" if _lacks_integers(device) else f" At this size, {faster} is fast here."
    if name in FAST_WITH:
        if lacking := FAST_WITH[name](device):
            return EMULATED, f"It saves memory, but not time. To be fast it needs {lacking}.{instead}"
        return FAST, "It saves memory, and this device multiplies it natively."
    if isinstance(backend, PackedBackend) and type(backend.config).__module__.startswith(f"{__package__}."):
        return EMULATED, f"It saves memory, but not time: every device multiplies it in float.{instead}"
    return UNKNOWN, "It comes from another pack, which decides how it runs."


def guidance(name: str, device: torch.device) -> Guidance:
    """For the method with its default options."""
    backend = build_backend(name, {})
    summary = re.sub(r"^[\d.]+ bits: ", "", find_method(name).label)
    # To an eighth of a bit, which drops a scale for each row and keeps a scale for each block.
    return Guidance(round(8 * _bits(backend)) / 8, summary, *_judge(name, backend, device))
