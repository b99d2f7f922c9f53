"""What would let a method take a layer whose shape it does not fit."""

import functools
from dataclasses import fields, replace

import torch

from ..backends import Method, PackedBackend, QuantBackend
from ..registry import SHORT_NAMES, build_backend

_ANY_SHAPE = ("bitsandbytes_nf4", "comfy_kitchen_fp8_w8a8")
_SIZING = (1024, 1024)


def _with_other_option(backend: PackedBackend, shape: tuple[int, int]) -> str | None:
    config = backend.config
    for field in fields(config):
        now = getattr(config, field.name)
        numbers = [value for value in field.metadata.get("choices", ()) if type(value) is int and 0 < value < now]
        for value in sorted(numbers, reverse=True) or [False] * (now is True and field.name == "convrot"):
            if not type(backend)(replace(config, **{field.name: value})).unfit(shape):
                return f"The option {field.name}={value} would take them."
    return None


@functools.lru_cache(maxsize=256)
def _remedy(kind: type[PackedBackend], config: Method, shape: tuple[int, int]) -> str:
    backend = kind(config)
    if option := _with_other_option(backend, shape):
        return option
    size = backend.weight_bytes(_SIZING, torch.bfloat16)
    others = {
        name: build_backend(name, {}) for name in (*(SHORT_NAMES[n] for n in ("w4a8", "int8", "nvfp4")), *_ANY_SHAPE)
    }
    fitting = [name for name, other in others.items() if not other.unfit(shape)]
    alike = [name for name in fitting if 0.7 < others[name].weight_bytes(_SIZING, torch.bfloat16) / size < 1.4]
    return f"The method {(alike or fitting)[0]} would take them." if fitting else ""


def remedy_for_shape(backend: QuantBackend, shape: tuple[int, int]) -> str:
    """A sentence with the nearest value of an option or, failing that, a method of about the same size."""
    return _remedy(type(backend), backend.config, shape) if isinstance(backend, PackedBackend) else ""
