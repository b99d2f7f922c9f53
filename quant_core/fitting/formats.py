"""The formats that Fit to Memory chooses among."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..planning.guidance import Speed, guidance
from ..planning.plan import DEFAULT_METHOD, Rule

_RUNGS = tuple(Rule(f"comfy_kitchen_int{bits}_w{bits}a8") for bits in (3, 4, 5, 6))
_NVFP4, _NF4 = (Rule(method, {"scale_search": True}) for method in ("fouroversix_nvfp4", "bitsandbytes_nf4"))

LADDER = (*_RUNGS, Rule(DEFAULT_METHOD), Rule(DEFAULT_METHOD, {"convrot": False}))
"""All on the int8 product. The last is for layers that rotation harms."""
STOCK_FORMATS = (_NVFP4, Rule(DEFAULT_METHOD))
"""Every ComfyUI that the pack runs on opens these."""
ALL_FORMATS = (_NF4, *STOCK_FORMATS)


@dataclass(frozen=True)
class Offer:
    formats: tuple[Rule, ...]
    reserve: tuple[Rule, ...]
    """Those that save no time on the device."""
    withheld: tuple[Rule, ...]
    """Rungs of the ladder that the host would not open."""


def offer(device: torch.device, host_opens: Callable[[Rule], bool] | None = None) -> Offer:
    """What is fast on the device or, where nothing is, everything. With `host_opens`, only what passes it."""
    allowed = (*LADDER, _NVFP4, _NF4) if host_opens is None else tuple(filter(host_opens, (*LADDER, _NVFP4)))
    fast = tuple(rule for rule in allowed if guidance(rule.method, device).state is Speed.FAST)
    formats = fast or tuple(rule for rule in allowed if rule is not _NF4)
    reserve = tuple(rule for rule in allowed if rule not in formats)
    return Offer(formats, reserve, tuple(rule for rule in _RUNGS if rule not in allowed))
