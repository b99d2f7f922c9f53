"""Regular expressions from users and from downloaded files, matched under a time limit."""

import math
import re
import warnings
from dataclasses import dataclass, field

import regex

from ..errors import QuantError, cut, first_line

LONGEST, REPEATS, SECONDS = 10_000, 10_000, 0.2
"""The limits on a pattern's length, on the product of its repeat counts such as `{3}`, and on the time per match."""
_COUNT = re.compile(r"\{(\d{1,20})")


@dataclass(unsafe_hash=True)
class TimeLimitedPattern:
    """A pattern in the syntax of `re`. Messages quote it as `shown`."""

    pattern: str
    shown: str = field(compare=False)

    def __post_init__(self) -> None:
        repeats = math.prod(max(1, int(count)) for count in _COUNT.findall(self.pattern[:LONGEST]))
        try:
            if len(self.pattern) > LONGEST or repeats > REPEATS:
                raise re.error(f"it is past the limit of {LONGEST} characters or repeats")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                re.compile(self.pattern)
            self._compiled = regex.compile(self.pattern)
        except Exception as error:  # Both compilers also raise RecursionError, OverflowError and others.
            cause = error if isinstance(error, re.error) else first_line(error)
            raise QuantError(
                f"'{cut(self.shown, 80)}' is not a valid regular expression: {cause}. Correct it, or use *."
            ) from error

    def _run(self, how: str, text: str) -> bool:
        try:
            return getattr(self._compiled, how)(text, timeout=SECONDS, concurrent=False) is not None
        except (TimeoutError, MemoryError):
            raise QuantError(
                f"'{cut(self.shown, 80)}' takes more than {SECONDS} seconds to match one name. Write it without a "
                "repeat inside a repeat, and with fewer wildcards."
            ) from None

    def fullmatch(self, text: str) -> bool:
        return self._run("fullmatch", text)

    def match(self, text: str) -> bool:
        return self._run("match", text)
