"""Suggests an option or another method for a layer whose shape the chosen method cannot quantize."""

from dataclasses import fields, replace

import torch

from ..backends import PackedBackend, QuantBackend
from ..registry import SHORT_NAMES, build_backend

_OTHERS = (*(SHORT_NAMES[name] for name in ("w4a8", "int8", "nvfp4", "fp8")), "bitsandbytes_nf4")
_SIZING = (1024, 1024)
"""The shape at which the sizes of two methods are compared."""


def _with_other_option(backend: PackedBackend, shape: tuple[int, int]) -> str | None:
    """Suggests a smaller group size or turning the Hadamard rotation off, if either would make the shape fit."""
    config = backend.config
    for field in fields(config):
        now, choices = getattr(config, field.name), field.metadata.get("choices", ())
        smaller = sorted((value for value in choices if 0 < value < now), reverse=True) if type(now) is int else []
        for value in [False] if field.name == "convrot" else smaller:
            if not type(backend)(replace(config, **{field.name: value})).unfit(shape):
                return f"The option {field.name}={value} would fit them."
    return None


def remedy_for_shape(backend: QuantBackend, shape: tuple[int, int]) -> str:
    """A sentence that suggests another value for an option, or else another method of about the same size."""
    if not isinstance(backend, PackedBackend):
        return ""
    if option := _with_other_option(backend, shape):
        return option
    size, others = backend.weight_bytes(_SIZING, torch.bfloat16), {name: build_backend(name, {}) for name in _OTHERS}
    fitting = [name for name, other in others.items() if not other.unfit(shape)]
    alike = [name for name in fitting if 0.7 < others[name].weight_bytes(_SIZING, torch.bfloat16) / size < 1.4]
    return f"The method {(alike or fitting)[0]} would fit them." if fitting else ""
