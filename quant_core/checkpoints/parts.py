"""Atomic file writing. A file is written under a hidden `.part` name, and gets its real name once it is complete."""

import contextlib
import errno
import itertools
import os
import re
import shutil
import signal
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import QuantError

_PART = re.compile(r"\.[0-9a-f]{32}\.part")
_STALE_SECONDS = 600
_OPEN: set[Path] = set()


class NotWritten(QuantError):
    """A file could not be written, for example because the disk is full."""


@dataclass
class PartialFile:
    """A file that is being written."""

    file: BinaryIO
    path: Path
    """The file's final path, which is settled only once the file is complete."""


def remove_stale_parts(folder: Path) -> None:
    """Delete the `.part` files that a killed process left. One that is still being written has changed recently."""
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # Another process may share the folder.
            if _PART.fullmatch(path.name) and path not in _OPEN and time.time() - path.stat().st_mtime > _STALE_SECONDS:
                path.unlink()


def remove_parts_on_sigterm() -> None:
    """Delete open `.part` files on SIGTERM, which skips all other clean-up. The signal still ends the process."""

    def end(number: int, frame: Any) -> None:
        for path in list(_OPEN):
            with contextlib.suppress(OSError):
                path.unlink()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, end)


def _publish(temporary: Path, names: Iterator[Path]) -> Path:
    """Give a closed file the first of the names that is free."""
    for path in names:
        try:
            try:
                os.link(temporary, path)  # Unlike a rename on POSIX, this fails if the name is taken.
            except FileExistsError:
                raise
            except OSError:  # FAT and some network drives have no links.
                if path.exists():
                    continue
                temporary.rename(path)
        except FileExistsError:
            continue
        return path
    raise QuantError(f"{path} already exists and was left as it is. Choose another name.")


@contextlib.contextmanager
def part_file(names: Path | Iterable[Path], size: int, overwrite: bool = False) -> Iterator[PartialFile]:
    """Open a file of about `size` bytes. On success it gets the first of `names` that is free, all in one folder."""
    candidates = iter([names] if isinstance(names, Path) else names)
    first = next(candidates)
    temporary = first.with_name(f".{uuid.uuid4().hex}.part")
    try:
        first.parent.mkdir(parents=True, exist_ok=True)
        remove_stale_parts(first.parent)
        free = shutil.disk_usage(first.parent).free
        if free < size:
            raise OSError(errno.ENOSPC, f"it needs {size / 2**20:.0f} MiB and the disk has {free / 2**20:.0f} MiB free")
        _OPEN.add(temporary)
        try:
            with temporary.open("xb") as file:
                yield (part := PartialFile(file, first))
                file.flush()
                os.fsync(file.fileno())
            part.path = (
                temporary.replace(first) if overwrite else _publish(temporary, itertools.chain([first], candidates))
            )
        finally:
            temporary.unlink(missing_ok=True)
            _OPEN.discard(temporary)
    except OSError as error:
        remedy = "Free some disk space" if error.errno == errno.ENOSPC else "Check that the folder can be written to"
        if isinstance(error, PermissionError) and overwrite and first.exists():
            remedy = "If the file is in use, close the program that has it open"
        raise NotWritten(f"{first.name} was not saved: {error.strerror or error}. {remedy}, and run again.") from error
