"""The commands behind `scripts/dev.py`. They use only the standard library, as they run before any install."""

import sys
from pathlib import Path

if sys.version_info < (3, 10):  # noqa: UP036 (the system's Python may be older than the project's)
    sys.exit(f"error: ComfyUI needs Python 3.10 or newer, and this is {sys.version.split()[0]}.")

REPOSITORY = Path(__file__).resolve().parents[2]


class DevError(Exception):
    """A failure whose message tells the user what to do; it is printed without a traceback."""


def say(message: str) -> None:
    """Print at once, so that the line keeps its place among the output of child processes."""
    print(message, flush=True)
