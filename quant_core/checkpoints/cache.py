"""A folder of finished files, each under a key, with a limit on its size. Several processes may share it.

An entry is a file and a JSON record of its fingerprint. The record is written last, so a crash leaves no entry.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..errors import format_size
from ..support.cancel import check_cancel
from .identity import fingerprint, key_for
from .parts import NotWritten, remove_stale_parts

_ENTRY = re.compile(r"[0-9a-f]{40}\.safetensors")
_LONG_AGO = 10**9
"""As a file's date. FAT has none before 1980."""


def _lock(path: Path) -> FileLock:
    """Keys that begin alike share a lock, so that there are never many lock files."""
    return FileLock(path.parent / "locks" / path.name[:2])


def _remove(path: Path) -> None:
    """Windows refuses while a model is mapped from the file. The record then stays, and so does the entry."""
    path.unlink(missing_ok=True)
    path.with_suffix(".json").unlink(missing_ok=True)


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit: int
    """In bytes."""
    reserve: int = 0
    """The bytes of the disk that it leaves free."""

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.safetensors"

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_locked = isinstance(error, PermissionError) and _ENTRY.fullmatch(
                Path(error.filename or "").stem + ".safetensors"
            )
            if is_locked:
                raise NotWritten(f"Its file in {self.folder} is in use by another program.") from error
            raise NotWritten(f"{self.folder} cannot be written to: {error.strerror}. Check the folder.") from error

    @contextlib.contextmanager
    def locked(self, key: str) -> Iterator[None]:
        """Hold this from `find` until the entry is open. Another process that wants it waits, and then finds it."""
        lock = _lock(self._path(key))
        with self._refusals():
            (self.folder / "locks").mkdir(parents=True, exist_ok=True)
            while not lock.is_locked:
                check_cancel()
                with contextlib.suppress(Timeout):
                    lock.acquire(timeout=0.5)
        try:
            yield
        finally:
            lock.release()

    def find(self, key: str) -> tuple[Path, Any] | None:
        """The entry's file and its notes. A damaged entry is removed, and so are others past the limit."""
        path = self._path(key)
        with self._refusals():
            with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                record = json.loads(path.with_suffix(".json").read_bytes())
                if record["check"] == key_for([fingerprint(path), record["notes"]]):
                    with contextlib.suppress(OSError, NotWritten):
                        os.utime(path.with_suffix(".json"))
                        self._make_room(path, path.stat().st_size, 0)
                    return path, record["notes"]
            _remove(path)
        return None

    @staticmethod
    def demote(path: Path) -> None:
        """Make the entry the first to go."""
        with contextlib.suppress(OSError):
            os.utime(path.with_suffix(".json"), (_LONG_AGO, _LONG_AGO))

    @staticmethod
    def drop(path: Path) -> None:
        """If the file is still in use, it is the first to go later."""
        try:
            _remove(path)
        except OSError:
            Cache.demote(path)

    def has_room_for(self, size: int) -> bool:
        """Whether it could take an entry of this size, if it gave up all others."""
        with contextlib.suppress(OSError):
            disk = next(folder for folder in (self.folder, *self.folder.parents) if folder.exists())
            held = sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))
            return size <= min(self.limit, shutil.disk_usage(disk).free + held - self.reserve)
        return False

    def _make_room(self, own: Path, size: int, new: int) -> None:
        """For an entry of `size` bytes, of which `new` are not yet written. Those used longest ago go first."""
        remove_stale_parts(self.folder)
        entries = []
        for path in self.folder.iterdir():
            with contextlib.suppress(OSError):
                if _ENTRY.fullmatch(path.name) and path != own:
                    record = path.with_suffix(".json")
                    entries.append((record.stat().st_mtime_ns if record.exists() else 0, path.stat().st_size, path))
        total, in_use = size + sum(entry_size for _, entry_size, _ in entries), 0
        wanted = new and new + self.reserve
        could_fit = shutil.disk_usage(self.folder).free + total - size >= wanted
        for _, entry_size, path in sorted(entries) if could_fit else ():
            if total > self.limit or shutil.disk_usage(self.folder).free < wanted:
                try:
                    with contextlib.nullcontext() if path.name[:2] == own.name[:2] else _lock(path).acquire(timeout=0):
                        _remove(path)
                    total -= entry_size
                except OSError:
                    in_use += entry_size
        if (free := shutil.disk_usage(self.folder).free) < wanted:
            spare = f", of which {format_size(self.reserve)} must stay so" * bool(self.reserve)
            raise NotWritten(
                f"It needs {format_size(new)}, and the disk of {self.folder} has {format_size(free)} free{spare}."
            )
        if total > self.limit:
            raise NotWritten(
                f"{format_size(in_use)} of the cache are in use by loaded models. Unload them, or restart ComfyUI."
            )

    def add(self, key: str, size: int, write: Callable[[Path], Any]) -> tuple[Path, Any]:
        """`write` makes the file, of about `size` bytes, whole or not at all, and returns notes for JSON."""
        path = self._path(key)
        if size > self.limit:
            raise NotWritten(
                f"It does not fit the cache's {self.limit / 2**30:.3g} GiB. Raise size_gb in Quantized Model Cache."
            )
        with self._refusals():
            self._make_room(path, size, size)
        notes = json.loads(json.dumps(write(path)))
        with self._refusals():
            record = {"check": key_for([fingerprint(path), notes]), "notes": notes}
            path.with_suffix(".json").write_text(json.dumps(record), encoding="utf-8")
            with contextlib.suppress(NotWritten):  # Another process may have added an entry meanwhile.
                self._make_room(path, path.stat().st_size, 0)
        return path, notes
