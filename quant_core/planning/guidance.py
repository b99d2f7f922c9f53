"""Tells the user what size and speed to expect of each method on a device, and which methods to try first.

It imports no method's library, and runs nothing on a GPU.
"""

import re
from dataclasses import dataclass

import torch

from ..backends import Method, PackedBackend, QuantBackend
from ..errors import QuantError, Wording
from ..kernels import choice, hardware, measurements
from ..layouts.merged import MERGED, base_of
from ..layouts.stacked import STACKED, pieces_of
from ..packed import Packed
from ..registry import QUANT_METHODS, SHORT_NAMES, build_backend, find_method
from ..support.libraries import install_advice, is_installed

_SHAPE = (3072, 3072)
FAST_FROM = 1.1
"""A method counts as fast from this measured speed, as a multiple of float's."""
RECOMMENDED = tuple(SHORT_NAMES[name] for name in ("int8", "w6a8", "w4a8"))
"""The methods that suit most users. ComfyUI's own loader reads their formats."""
RECOMMENDED_IF_FAST = SHORT_NAMES["nvfp4"]
_FORMAT_NAMES = {method: name if name in ("int8", "fp8") else name.upper() for name, method in SHORT_NAMES.items()}


class Speed(Wording):
    FAST = "fast"
    """The device multiplies in the method's own precision."""
    EMULATED = "emulated"
    """Only memory is saved."""
    UNAVAILABLE = "unavailable"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Guidance:
    bits: float
    summary: str
    state: Speed
    advice: str
    """Why the method has this state, and what would improve it."""
    format_name: str
    is_recommended: bool


def format_name(method: str) -> str:
    """The short name of the method's format, such as W4A8. A method without a short name keeps its own."""
    return _FORMAT_NAMES.get(method, method)


def _bits(backend: QuantBackend) -> float:
    return 8 * backend.weight_bytes(_SHAPE, torch.bfloat16) / (_SHAPE[0] * _SHAPE[1])


def _speed_key(name: str) -> str:
    return f"speed of the kernel of {name}"


def remember_speed(name: str, device: torch.device, speed: float) -> None:
    """`speed` is that of the method's own kernel, as a multiple of float's. It is 0 if that kernel did not run."""
    measurements.remember(device, _speed_key(name), speed, overwrite=True)


def _judge(name: str, backend: QuantBackend, device: torch.device) -> tuple[Speed, str]:
    library = getattr(backend, "library", "").partition(".")[0]
    if library and not is_installed(library):
        return Speed.UNAVAILABLE, f"It needs the {library} package. {install_advice(library)}"
    try:
        backend.validate_device(device)
    except QuantError as refusal:
        return Speed.UNAVAILABLE, str(refusal)
    fast_on = type(backend.config).fast_on if isinstance(backend, PackedBackend) else None
    if fast_on is None:
        return Speed.UNKNOWN, "It comes from another pack, which decides how it runs."
    if choice.is_plain_forced():
        return Speed.EMULATED, f"{choice.PLAIN_SWITCH} is set, which turns the fast kernels off."
    speed, missing = measurements.recall(device, _speed_key(name)), fast_on(device)
    if isinstance(speed, float) and speed > 0:
        needs = f" To be fast it needs {missing}." if speed < FAST_FROM and missing else ""
        return (
            Speed.FAST if speed >= FAST_FROM else Speed.EMULATED,
            f"Measured here at {speed:.1f} times the speed of float.{needs}",
        )
    if missing is None and speed == 0:
        return Speed.EMULATED, "In Check This Machine its kernel failed or was too slow. That report says which."
    if missing is None:
        return Speed.FAST, "This device has a fast kernel for it."
    if fast_on is hardware.kitchen_integer_product and device.type != "cpu" and speed is None:
        return Speed.EMULATED, (
            f"To be fast it needs {missing}. "
            "PyTorch's int8 matrix multiplication may still save some time: run Check This Machine to find out."
        )
    cause = "Every device multiplies it in float." if fast_on is hardware.nowhere else f"To be fast it needs {missing}."
    faster = "comfy_kitchen_int4_w4a8" if _bits(backend) < 6 else "comfy_kitchen_int8_w8a8"
    is_faster = name != faster and _is_fast(faster, device)
    instead = f" {faster} is fast here, at a similar size." if is_faster else ""
    return Speed.EMULATED, cause + instead


def _is_fast(name: str, device: torch.device) -> bool:
    return _judge(name, build_backend(name, {}), device)[0] is Speed.FAST


def guidance(name: str, device: torch.device) -> Guidance:
    """The size and speed to expect of a method with its default options."""
    backend = build_backend(name, {})
    is_own = isinstance(backend.config, Method) and getattr(backend.config, "name", "") == name
    summary = (getattr(backend.config, "summary", "") if is_own else "") or find_method(name).label
    summary = re.sub("; (fast|emulated) .*", "", summary)  # The advice gives the speed, for this very device.
    # Rounding to an eighth of a bit hides the negligible cost of row scales, and keeps that of block scales.
    bits = round(8 * _bits(backend)) / 8
    state, advice = _judge(name, backend, device)
    is_recommended = name in RECOMMENDED or (name == RECOMMENDED_IF_FAST and state is Speed.FAST)
    return Guidance(bits, summary, state, advice, format_name(name), is_recommended)


def runs_fast(weight: Packed, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernel that would multiply this weight can be expected to beat float on the device."""
    if weight.layout == MERGED:
        return runs_fast(base_of(weight), device, dtype)
    if weight.layout == STACKED:
        return all(runs_fast(piece, device, dtype) for piece in pieces_of(weight))
    if choice.chosen_kernel(weight, device, dtype).is_fallback:
        return False
    if weight.method not in QUANT_METHODS:  # It comes from another program's file.
        return True
    backend = build_backend(weight.method, {})
    if device.type != "cpu" and isinstance(backend, PackedBackend) and backend.config.drawback(weight.shape[1]):
        return False
    return _is_fast(weight.method, device)
