"""Formats JSON and draws progress bars for the command line."""

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from tqdm import tqdm

_STEPS = 1000


def as_json(data: object) -> str:
    """JSON has no NaN and no infinity, so those become null."""
    return json.dumps(json.loads(json.dumps(data), parse_constant=lambda name: None), indent=2)


@contextmanager
def progress_bar(title: str = "") -> Iterator[Callable[[float], object]]:
    """Yields a function that takes the share of the work that is done. The bar appears at its first call."""
    bar_format = f"{title} {{percentage:3.0f}}%|{{bar}}| {{remaining}} left".lstrip()
    with ExitStack() as stack:
        bar = functools.cache(lambda: stack.enter_context(tqdm(total=_STEPS, bar_format=bar_format, mininterval=1)))
        yield lambda share: bar().update(round(share * _STEPS) - bar().n)
