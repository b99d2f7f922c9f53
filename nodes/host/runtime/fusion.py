"""Turns off ComfyUI's fused path, which runs some quantized layers without calling them or their hooks."""

import contextlib
from collections.abc import Iterator
from typing import Any

import comfy.ops


class _Opaque:
    """A layer that shows no weight, so that ComfyUI has to call it."""

    weight = None
    comfy_force_forward = True

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._layer(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


@contextlib.contextmanager
def every_layer_called() -> Iterator[None]:
    fused = comfy.ops.linear_input_act
    comfy.ops.linear_input_act = lambda linear, *args, **kwargs: fused(_Opaque(linear), *args, **kwargs)
    try:
        yield
    finally:
        comfy.ops.linear_input_act = fused
