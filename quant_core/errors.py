"""The errors that the library raises, and helpers for the text of messages."""

import difflib
import logging
from collections.abc import Iterable
from enum import Enum

LONGEST_MESSAGE = 2000


def printable(text: str) -> str:
    """Escape line ends and terminal control codes, which a name from a file may contain."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))


def _escape_arguments(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(printable(value) if isinstance(value, str) else value for value in record.args)
    return True


logger = logging.getLogger("quant_core")
logger.addFilter(_escape_arguments)


def cut(text: str, length: int) -> str:
    """Shorten the text to about this length by removing its middle."""
    return text if len(text) <= length else f"{text[: length // 2]} ... {text[-(length // 2 - 5) :]}"


class QuantError(ValueError):
    """A file, rule or device cannot be used. The message gives the cause and the remedy."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(cut(printable(arg), LONGEST_MESSAGE) if isinstance(arg, str) else arg for arg in args))


class UnavailableError(QuantError):
    """A method needs a library or a device that this machine lacks."""


class Unreadable(ValueError):
    """A layer is undamaged, but in an unsupported format. The arguments are the cause and, optionally, a remedy."""

    def sentences(self) -> str:
        cause, remedy = (*self.args, "Use the loader that the file was made for, or quantize the float model")[:2]
        return f"{cause}. {remedy}."


class Damaged(ValueError):
    """A file is damaged, as after a failed download, so downloading it again may help."""


def some(names: Iterable[str], limit: int = 4) -> str:
    """Join the first few names, and count the others."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def nearest(name: str, candidates: Iterable[str], limit: int = 4) -> list[str]:
    return difflib.get_close_matches(name[:200], list(candidates), n=limit, cutoff=0)


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__


def format_size(size: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB")):
        if size >= unit:
            return f"{size / unit:.2f} {name}"
    return f"{size / 1024:.1f} KiB"


def typable_gib(size: int) -> str:
    """Format a size in GiB, rounded up to the three decimals that the nodes' fields accept."""
    return f"{-(-size * 1000 // 2**30) / 1000:.3f}".rstrip("0").rstrip(".")


class Wording(str, Enum):
    """An enum whose members code compares, and whose values are the text that a report shows."""

    __str__ = str.__str__
