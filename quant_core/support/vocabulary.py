"""The caller's names for its inputs, so that advice in a message names only inputs that the user has.

The nodes, the command line and the library share their messages, but each names an input differently or lacks it.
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
    """Declare the caller's inputs. `same` have the names of the node inputs, and `spelt` maps others to their names.

    For the switch `protect_sensitive`, give the words for turning it off.
    """
    token = _NAMES.set({**dict(zip(same, same, strict=True)), **spelt})
    try:
        yield
    finally:
        _NAMES.reset(token)


def input_name(name: str) -> str:
    """Return the caller's name for a node input, or an empty string if the caller has no such input."""
    return _NAMES.get().get(name, "")
