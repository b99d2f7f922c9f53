"""Regular expressions from users and from downloaded files, matched under a limit."""

import math
import re
import time
import warnings

import regex

from ..errors import QuantError, cut, first_line

LONGEST, REPEATS, SECONDS = 10_000, 10_000, 2.0
"""The characters of a pattern; the product of its counts, such as `{3}`; and the time of all slow matches in a row."""
_SLOW, _PAUSE = 0.001, 5.0
_COUNT = re.compile(r"\{(\d{1,20})")
_spent, _last_slow = 0.0, -math.inf


class Bounded:
    """It has the syntax of `re`. Each text is matched once."""

    def __init__(self, pattern: str, shown: str) -> None:
        self.pattern, self._shown = pattern, cut(shown, 80)
        self._known: dict[tuple[str, str], bool] = {}
        try:
            if len(pattern) > LONGEST or math.prod(max(1, int(n)) for n in _COUNT.findall(pattern)) > REPEATS:
                raise re.error(f"it is past the limit of {LONGEST} characters or repeats")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                re.compile(pattern)
            self._compiled = regex.compile(pattern)
        except Exception as error:  # Both compilers also raise RecursionError, OverflowError and others.
            cause = error if isinstance(error, re.error) else first_line(error)
            raise QuantError(
                f"'{self._shown}' is not a valid regular expression: {cause}. Correct it, or use *."
            ) from error

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bounded) and self.pattern == other.pattern

    def __hash__(self) -> int:
        return hash(self.pattern)

    def _run(self, how: str, text: str) -> bool:
        global _spent, _last_slow
        if (how, text) not in self._known:
            start = time.thread_time()
            _spent *= time.monotonic() - _last_slow < _PAUSE
            try:
                found = getattr(self._compiled, how)(text, timeout=max(0.1, SECONDS - _spent))
                if (took := time.thread_time() - start) > _SLOW:
                    _spent, _last_slow = _spent + took, time.monotonic()
                if _spent > SECONDS:
                    raise TimeoutError
            except (TimeoutError, MemoryError):
                _spent = 0.0
                raise QuantError(
                    f"'{self._shown}' takes more than {SECONDS:.0f} seconds to match. Write it without a repeat "
                    "inside a repeat, and with fewer wildcards."
                ) from None
            self._known[how, text] = found is not None
        return self._known[how, text]

    def fullmatch(self, text: str) -> bool:
        return self._run("fullmatch", text)

    def match(self, text: str) -> bool:
        return self._run("match", text)
