"""Links and locks that behave alike on Windows, macOS and Linux."""

import contextlib
import errno
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from . import say


def link_folder(link: Path, target: Path) -> None:
    """Make `link` lead to the folder `target`."""
    try:
        link.symlink_to(target, target_is_directory=True)
    except OSError:
        # Windows allows symbolic links only in developer mode, but junctions always.
        if not _junction(link, target):
            shutil.copytree(target, link, ignore=shutil.ignore_patterns(".*", "__pycache__", "demo_output"))


def _junction(link: Path, target: Path) -> bool:
    if sys.platform == "win32":
        import _winapi

        with contextlib.suppress(OSError):
            _winapi.CreateJunction(str(target), str(link))
            return True
    return False


def link_file(link: Path, target: Path) -> None:
    """Make `link` lead to the file `target`, by the cheapest means that this system allows."""
    for make in (link.symlink_to, link.hardlink_to):
        with contextlib.suppress(OSError):
            make(target)
            return
    say(f"Copying {target}, since this system cannot link to it")
    shutil.copyfile(target, link)


def remove(path: Path) -> None:
    """Remove a link to a folder, or a real folder, if there is one. What any link leads to stays."""
    if path.is_symlink():
        path.unlink()
        return
    try:
        # Also removes a junction, at which rmtree would stop.
        path.rmdir()
    except FileNotFoundError:
        pass
    except OSError:
        shutil.rmtree(path)


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Hold a lock on `path`. The system drops it with the process, so a killed run leaves none behind."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        if not _try_lock(file):
            say(f"Waiting for another dev.py that is using {path.parent}")
            while not _try_lock(file):
                time.sleep(0.2)
        yield


def _try_lock(file: IO[bytes]) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        raise
    return True
