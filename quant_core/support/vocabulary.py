"""The names by which the caller knows its inputs, so that advice names only an input that the user has.

The nodes, the command and the library share their messages, but each spells an input in its own way, or lacks it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

_LIBRARY = {
    "target_modules": "target_modules",
    "exclude_modules": "exclude_modules",
}
_NAMES: ContextVar[Mapping[str, str]] = ContextVar("input_names", default=_LIBRARY)


@contextmanager
def with_inputs(*same: str, **spelt: str) -> Iterator[None]:
    """Declare the caller's inputs, by their names in the nodes. `spelt` are those that the caller names otherwise.

    For the switch `protect_sensitive`, give the words for turning it off.
    """
    token = _NAMES.set({**dict(zip(same, same, strict=True)), **spelt})
    try:
        yield
    finally:
        _NAMES.reset(token)


def input_name(name: str) -> str:
    """The caller's name for a node's input, or an empty string if it has no such input."""
    return _NAMES.get().get(name, "")
