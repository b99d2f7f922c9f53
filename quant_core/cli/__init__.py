"""This package is the `quant-core` command line."""

from collections.abc import Sequence

from .arguments import parse

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    from .commands import run  # Imported late, because importing torch takes seconds.

    return run(options)
