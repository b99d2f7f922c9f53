"""Text and a progress bar for the command line."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from tqdm import tqdm

_STEPS = 1000


def printable(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


@contextmanager
def progress_bar(title: str = "") -> Iterator[Callable[[float], object]]:
    """Yields a function that takes the share of the work that is done. The bar appears at its first call."""
    form = f"{title} " * bool(title) + "{percentage:3.0f}%|{bar}| {remaining} left"
    with ExitStack() as stack:
        bar = functools.cache(lambda: stack.enter_context(tqdm(total=_STEPS, bar_format=form, mininterval=1)))
        yield lambda share: bar().update(round(share * _STEPS) - bar().n)
