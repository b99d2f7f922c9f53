"""Reproduce, outside ComfyUI, its choice of which comfy-kitchen backends are enabled."""

from collections.abc import Iterator
from contextlib import contextmanager

import comfy_kitchen as ck
import torch


@contextmanager
def backends_of_comfyui() -> Iterator[None]:
    """Disable the backends that ComfyUI disables by default: Triton, and CUDA if torch's CUDA is older than 13."""
    is_old = int(str(torch.version.cuda or 0).partition(".")[0]) < 13
    names = list(filter(ck.registry.is_available, ("triton", "cuda") if is_old else ("triton",)))
    try:
        for name in names:
            ck.registry.disable(name)
        yield
    finally:
        for name in names:
            ck.registry.enable(name)
