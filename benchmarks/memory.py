"""Measure the peak of a process's private memory, which excludes the files that it maps."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import psutil


def private_bytes(process: psutil.Process) -> int:
    info = process.memory_info()
    if sys.platform == "win32":
        return info.private
    return info.rss - info.shared if sys.platform == "linux" else info.rss


@dataclass
class Peak:
    """A process's private bytes at the start of a measurement, and at their highest."""

    start: int
    bytes: int


@contextlib.contextmanager
def watching(process: psutil.Process) -> Iterator[Peak]:
    peak, done = Peak(private_bytes(process), 0), threading.Event()

    def watch() -> None:
        with contextlib.suppress(psutil.Error):
            while not done.wait(0.002):
                peak.bytes = max(peak.bytes, private_bytes(process))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()
