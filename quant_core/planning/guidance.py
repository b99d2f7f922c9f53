"""What to expect of each method on a device. It imports no method's library, and does no work on a GPU."""

import re
from dataclasses import dataclass

import torch

from ..backends import Method, PackedBackend, QuantBackend
from ..errors import QuantError, Wording
from ..kernels import choice, hardware, measurements
from ..registry import build_backend, find_method
from ..support.libraries import install_advice, is_installed

_SHAPE = (3072, 3072)
FAST_FROM = 1.1
"""A measured speed, as a multiple of float's."""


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


def _bits(backend: QuantBackend) -> float:
    return 8 * backend.weight_bytes(_SHAPE, torch.bfloat16) / (_SHAPE[0] * _SHAPE[1])


def _subject(name: str) -> str:
    return f"speed of the kernel of {name}"


def remember_speed(name: str, device: torch.device, speed: float) -> None:
    """`speed` is that of the method's own kernel, as a multiple of float's. It is 0 if that kernel did not run."""
    measurements.remember(device, _subject(name), speed, overwrite=True)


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
        return Speed.EMULATED, f"It saves memory, but not time, as {choice.PLAIN_SWITCH} is set."
    speed, missing = measurements.recall(device, _subject(name)), fast_on(device)
    if isinstance(speed, float) and speed > 0:
        needs = f" To be fast it needs {missing}." if speed < FAST_FROM and missing else ""
        return (
            Speed.FAST if speed >= FAST_FROM else Speed.EMULATED,
            f"Measured here at {speed:.1f} times the speed of float.{needs}",
        )
    if missing is None and speed == 0:
        return Speed.EMULATED, "Its kernel failed, or lost to decoding, in Check This Machine. Run that to see which."
    if missing is None:
        return Speed.FAST, "It saves memory, and this device multiplies it natively."
    if fast_on is hardware.kitchen_integer_product and device.type != "cpu" and speed is None:
        return Speed.EMULATED, (
            f"It saves memory. Its compiled kernel needs {missing}. "
            "Without that, torch's integer product may still save time: Check This Machine measures it."
        )
    cause = (
        ": every device multiplies it in float" if fast_on is hardware.nowhere else f". To be fast it needs {missing}"
    )
    faster = "comfy_kitchen_int4_w4a8" if _bits(backend) < 6 else "comfy_kitchen_int8_w8a8"
    is_faster = name != faster and _is_fast(faster, device)
    instead = f" At this size, {faster} is fast here." if is_faster else ""
    return Speed.EMULATED, f"It saves memory, but not time{cause}.{instead}"


def _is_fast(name: str, device: torch.device) -> bool:
    return _judge(name, build_backend(name, {}), device)[0] is Speed.FAST


def guidance(name: str, device: torch.device) -> Guidance:
    """The size and speed to expect of a method with its default options."""
    backend = build_backend(name, {})
    is_own = isinstance(backend.config, Method) and getattr(backend.config, "name", "") == name
    summary = getattr(backend.config, "summary", "") * is_own or find_method(name).label
    summary = re.sub("; (fast|emulated) .*", "", summary)  # The advice says that, for this device.
    # To an eighth of a bit, which drops a scale for each row and keeps a scale for each block.
    return Guidance(round(8 * _bits(backend)) / 8, summary, *_judge(name, backend, device))
