"""The formats that the allocator chooses among, and which of them are fast on a device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..backends import PackedBackend
from ..kernels.choice import is_plain_forced
from .plan import DEFAULT_METHOD, KEEP, Rule

W3A8, W4A8, W5A8, W6A8 = RUNGS = tuple(Rule(f"comfy_kitchen_int{bits}_w{bits}a8") for bits in (3, 4, 5, 6))
INT8 = Rule(DEFAULT_METHOD)
UNROTATED_INT8 = Rule(DEFAULT_METHOD, {"convrot": False})
"""int8 without the Hadamard rotation, for the layers that the rotation harms."""
NVFP4, NF4 = (Rule(method, {"scale_search": True}) for method in ("fouroversix_nvfp4", "bitsandbytes_nf4"))
LOW_RANK = "low_rank"
RANKS = tuple(Rule(LOW_RANK, {"rank": rank}) for rank in (8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512))

LADDER = (*RUNGS, INT8, UNROTATED_INT8)
"""The W3A8 to W6A8 formats and int8. All of them run on the int8 matrix multiplication."""
STOCK_FORMATS = (NVFP4, INT8)
"""Every ComfyUI that the pack runs on opens these."""
_TYPICAL_ERRORS = {W3A8.method: 0.145, W4A8.method: 0.071, W5A8.method: 0.039, W6A8.method: 0.02, INT8.method: 0.0085}


def typical_noise(rule: Rule) -> float:
    """Return the format's typical round-to-nearest error power, as a share of the weight's power."""
    return 0.0 if rule.method == KEEP else _TYPICAL_ERRORS.get(rule.method, 0.085) ** 2


@dataclass(frozen=True)
class OfferedFormats:
    """The formats that the allocator may use on one device, or for publishing."""

    formats: tuple[Rule, ...]
    reserve: tuple[Rule, ...]
    """Formats that are no faster than float on the device. They are used only if the others cannot fit."""
    withheld: tuple[Rule, ...]
    """The rungs of the ladder that ComfyUI's built-in loader would not open."""
    fitted: tuple[Rule, ...] = ()
    """The low-rank formats, which suit only a layer whose every possible input is known."""

    @property
    def for_timestep_layers(self) -> list[Rule]:
        """The formats that need statistics, which a sweep gives to a layer that sees only the timestep."""
        return [rule for rule in (*self.formats, *self.reserve) if rule == W3A8] + list(self.fitted)


def offer_for_publishing(bits: float) -> OfferedFormats:
    """The formats that a released ComfyUI opens. A file of 8 bits is int8 alone, so that the oldest opens it too."""
    return OfferedFormats((INT8, UNROTATED_INT8) if bits == 8 else (W4A8, W6A8, INT8, UNROTATED_INT8), (), ())


def has_kernel(rule: Rule, device: torch.device) -> bool:
    """Return whether the device has a fast kernel for the format. No timing is used, so plans are repeatable."""
    backend = rule.backend()
    fast_on = type(backend.config).fast_on if isinstance(backend, PackedBackend) else None
    return fast_on is not None and fast_on(device) is None and not is_plain_forced()


def offer(device: torch.device, host_opens: Callable[[Rule], bool] | None = None) -> OfferedFormats:
    """Offer the formats that have a fast kernel on the device or, if none has, all but NF4.

    With `host_opens`, only the formats that pass it are considered.
    """
    allowed = (*LADDER, NVFP4, NF4) if host_opens is None else tuple(filter(host_opens, (*LADDER, NVFP4)))
    fast = tuple(rule for rule in allowed if has_kernel(rule, device))
    formats = fast or tuple(rule for rule in allowed if rule is not NF4)
    reserve = tuple(rule for rule in allowed if rule not in formats)
    withheld = tuple(rule for rule in RUNGS if rule not in allowed)
    return OfferedFormats(formats, reserve, withheld, RANKS if host_opens is None else ())
