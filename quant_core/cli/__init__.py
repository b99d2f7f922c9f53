"""The command `quant-core`."""

from collections.abc import Sequence

from .arguments import parse

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    from .commands import run  # Only now, as importing torch takes seconds.

    return run(options)
