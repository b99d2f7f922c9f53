"""Points a model's wrappers and callbacks at a copy of its module tree.

A step cache such as TeaCache keeps the network in a closure, and patches it whenever the sampler calls the wrapper.
Left as it is, that wrapper would patch a network that no longer runs, and keep its float weights in memory.
"""

import copy
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from comfy.model_patcher import ModelPatcher

from .reach import ENDS, held_by

Successor = Callable[[Any], Any]
"""A function that returns an object's replacement, or the object itself if it needs none."""


class CannotRedirect(Exception):
    """Something holds an outdated object in a way that cannot be copied."""


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, type) and "<locals>" in value.__qualname__:  # Its methods may be closures.
        return vars(value).values()
    return () if isinstance(value, (*ENDS, ModelPatcher)) else held_by(value)


def _explore(root: Any, successor: Successor) -> tuple[dict[int, Any], list[Any]]:
    """Walk all objects that `root` refers to, and sort them into two groups.

    Return, by id, the replacement of each object that needs no copy; and the list of objects that must be copied
    because they lead to a replaced one.
    """
    objects, waiting = {id(root): root}, [root]
    holders: dict[int, list[Any]] = defaultdict(list)
    while waiting:
        value = waiting.pop()
        if successor(value) is value:
            for member in _members(value):
                holders[id(member)].append(value)
                if id(member) not in objects:
                    objects[id(member)] = member
                    waiting.append(member)
    successors = {key: successor(value) for key, value in objects.items()}
    waiting = [value for key, value in objects.items() if successors[key] is not value]
    to_copy = []
    while waiting:
        for holder in holders[id(waiting.pop())]:
            if successors.pop(id(holder), None) is not None:
                to_copy.append(holder)
                waiting.append(holder)
    return successors, to_copy


def _copy_functions(to_copy: list[Any], memo: dict[int, Any]) -> None:
    """`deepcopy` leaves functions and their closures alone, so their copies are put in its memo."""
    cells = [value for value in to_copy if isinstance(value, types.CellType)]
    functions = [value for value in to_copy if isinstance(value, types.FunctionType)]
    memo.update({id(cell): types.CellType() for cell in cells})
    for function in functions:
        closure = tuple(memo.get(id(cell), cell) for cell in function.__closure__ or ())
        memo[id(function)] = types.FunctionType(function.__code__, function.__globals__, None, None, closure)
    for method in (value for value in to_copy if isinstance(value, types.MethodType)):
        owner, name = memo.get(id(method.__self__)), getattr(method, "__name__", "")
        if owner is not None:  # A quantized layer has another class, and so another `forward`.
            is_own = getattr(type(method.__self__), name, None) is method.__func__
            own = getattr(type(owner), name, method.__func__)
            memo[id(method)] = types.MethodType(own if is_own else memo[id(method.__func__)], owner)
    for function in functions:
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            setattr(memo[id(function)], name, copy.deepcopy(getattr(function, name), memo))
    for cell in cells:
        memo[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, memo)


def redirected(root: Any, successor: Successor) -> Any:
    """The value with every outdated object in it exchanged for its successor.

    Only what leads to such an object is copied. The rest is shared, as it is between clones of a patcher.
    """
    memo, to_copy = _explore(root, successor)
    if not to_copy:
        return successor(root)
    try:
        _copy_functions(to_copy, memo)
        result = copy.deepcopy(root, memo)
    except Exception as error:  # Another pack's objects may raise anything when they are copied.
        raise CannotRedirect from error
    if _explore(result, successor)[1]:
        raise CannotRedirect
    return result
