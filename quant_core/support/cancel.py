"""Cooperative cancellation, which lets the caller stop long work in the middle of a layer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_check: ContextVar[Callable[[], None] | None] = ContextVar("quant_core_cancel", default=None)


@contextmanager
def cancellable(check: Callable[[], None]) -> Iterator[None]:
    """Call `check` often while the block runs. It cancels the work by raising."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def check_cancel() -> None:
    check = _check.get()
    if check is not None:
        check()
