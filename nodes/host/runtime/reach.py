"""Searches the objects that a module tree refers to, directly or through any other object."""

import gc
import logging
import types
from collections.abc import Container, Iterable
from typing import Any

from torch import Tensor, nn

ENDS = (str, int, float, type(None), type, types.ModuleType, types.FrameType, logging.Logger, Tensor)
"""The search stops at these types, which hold nothing or lead to the whole program."""


def held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):  # Without its globals.
        return (value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value))
    return gc.get_referents(value)


def path_to(model: nn.Module, targets: Container[int]) -> tuple[str, int] | None:
    """The attribute from which one of the objects with these ids is reached, and that id."""
    modules = dict(model.named_modules())
    seen = set(map(id, modules.values()))
    for name, module in modules.items():
        for attribute, start in vars(module).items():
            waiting = [start]
            while waiting:
                value = waiting.pop()
                if id(value) in targets:
                    return f"{name}.{attribute}".lstrip("."), id(value)
                if not isinstance(value, ENDS) and id(value) not in seen:
                    seen.add(id(value))
                    waiting += held_by(value)
    return None
