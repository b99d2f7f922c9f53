"""Text and a progress bar for the command line."""

import sys
import time

_WIDTH = 30


def printable(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


class ProgressBar:
    """One line that is drawn again on a terminal; in a log, a new line at each tenth."""

    def __init__(self) -> None:
        self._start, self._shown = time.monotonic(), 0

    def __call__(self, share: float) -> None:
        live = sys.stderr.isatty()
        step = int(share * (100 if live else 10))
        if step == self._shown:
            return
        self._shown = step
        minutes, seconds = divmod(round((time.monotonic() - self._start) * (1 - share) / share), 60)
        line = f"[{'#' * int(share * _WIDTH):<{_WIDTH}}] {share:4.0%}  {minutes}:{seconds:02} left"
        print(f"\r{line} " if live else line, end="" if live and share < 1 else "\n", file=sys.stderr, flush=True)
