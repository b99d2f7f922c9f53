"""What to expect of each method on a device. It imports no method's library, and does no work on a GPU."""

import importlib.util
from dataclasses import dataclass

import torch

from ..backends import Method, PackedBackend, QuantBackend
from ..errors import QuantError, Wording
from ..kernels import hardware
from ..registry import build_backend, find_method

_SHAPE = (3072, 3072)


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


def _judge(backend: QuantBackend, device: torch.device) -> tuple[Speed, str]:
    library = getattr(backend, "library", "").partition(".")[0]
    if library and importlib.util.find_spec(library) is None:
        return Speed.UNAVAILABLE, f"It needs the {library} package. Install it with ComfyUI's pip."
    try:
        backend.validate_device(device)
    except QuantError as refusal:
        return Speed.UNAVAILABLE, str(refusal)
    fast_on = type(backend.config).fast_on if isinstance(backend, PackedBackend) else None
    if fast_on is None:
        return Speed.UNKNOWN, "It comes from another pack, which decides how it runs."
    if (missing := fast_on(device)) is None:
        return Speed.FAST, "It saves memory, and this device multiplies it natively."
    cause = (
        ": every device multiplies it in float" if fast_on is hardware.nowhere else f". To be fast it needs {missing}"
    )
    faster = "comfy_kitchen_int4_w4a8" if _bits(backend) < 6 else "comfy_kitchen_int8_w8a8"
    instead = "" if hardware.integer_product(device) else f" At this size, {faster} is fast here."
    return Speed.EMULATED, f"It saves memory, but not time{cause}.{instead}"


def guidance(name: str, device: torch.device) -> Guidance:
    """The size and speed to expect of a method with its default options."""
    backend = build_backend(name, {})
    is_own = isinstance(backend.config, Method) and getattr(backend.config, "name", "") == name
    summary = getattr(backend.config, "summary", "") * is_own or find_method(name).label
    # To an eighth of a bit, which drops a scale for each row and keeps a scale for each block.
    return Guidance(round(8 * _bits(backend)) / 8, summary, *_judge(backend, device))
