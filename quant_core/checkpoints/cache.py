"""A folder of finished files, each under a key, with a limit on its size.

An entry is a file and a JSON record of its checksum. The record is written last, so a crash leaves no entry.
"""

import contextlib
import hashlib
import json
import os
import re
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import QuantError
from ..support.cancel import check_cancel

_ENTRY = re.compile(r"[0-9a-f]{40}\.safetensors")
_PART = re.compile(r"\.[0-9a-f]{32}\.part")
_ABANDONED_SECONDS = 600
_PIECE = 1 << 24


def key_for(description: object) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True, default=str).encode()).hexdigest()[:40]


def fingerprint(path: Path) -> list[object]:
    """What tells one version of a file from another without reading all of it."""
    status, samples = path.stat(), hashlib.sha256()
    with path.open("rb") as file:
        for index in range(64):
            file.seek(status.st_size * index // 64)
            samples.update(file.read(1 << 16))
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, samples.hexdigest()]


def _checksum(path: Path, notes: object) -> int:
    value = zlib.crc32(json.dumps(notes).encode())
    with path.open("rb") as file:
        while piece := file.read(_PIECE):
            check_cancel()
            value = zlib.crc32(piece, value)
    return value


def _remove(path: Path) -> bool:
    """Windows refuses while a model is mapped from the file."""
    try:
        path.unlink(missing_ok=True)
        path.with_suffix(".json").unlink(missing_ok=True)
    except OSError:
        return False
    return True


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit: int
    """In bytes."""

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.safetensors"

    def find(self, key: str) -> tuple[Path, Any] | None:
        """The entry's file and its notes. A damaged entry is removed, and so are others past the limit."""
        path = self._path(key)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(path.with_suffix(".json").read_bytes())
            if record["checksum"] == _checksum(path, record["notes"]):
                with contextlib.suppress(OSError):
                    os.utime(path.with_suffix(".json"))
                    self._make_room(path.stat().st_size, keep=path)
                return path, record["notes"]
        self.discard(key)
        return None

    def discard(self, key: str) -> None:
        _remove(self._path(key))

    def _make_room(self, size: int, keep: Path | None = None) -> bool:
        """Remove what a crash left, then the entries that were used longest ago. Other files are never touched."""
        entries = []
        for path in self.folder.iterdir():
            with contextlib.suppress(OSError):  # Another process may share the folder.
                status, record = path.stat(), path.with_suffix(".json")
                if _PART.fullmatch(path.name) and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
                elif _ENTRY.fullmatch(path.name) and path != keep:
                    entries.append((record.stat().st_mtime_ns if record.exists() else 0, status.st_size, path))
        total = size + sum(entry_size for _, entry_size, _ in entries)
        for _, entry_size, path in sorted(entries):
            if total > self.limit and _remove(path):
                total -= entry_size
        return total <= self.limit

    def add(self, key: str, size: int, write: Callable[[Path], object], notes: object) -> None:
        """`write` makes the file, of about `size` bytes, whole or not at all."""
        path = self._path(key)
        full = QuantError(f"It does not fit the cache's {self.limit / 2**30:.3g} GiB. Raise size_gb.")
        if size > self.limit:
            raise full
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.discard(key)
            if not self._make_room(size):
                raise full
            write(path)
            if not self._make_room(path.stat().st_size, keep=path):
                raise full
            record = {"checksum": _checksum(path, notes), "notes": notes}
            path.with_suffix(".json").write_text(json.dumps(record), encoding="utf-8")
        except BaseException as error:
            self.discard(key)
            if isinstance(error, OSError):
                raise QuantError(f"{self.folder} cannot be written to: {error.strerror}. Check the folder.") from error
            raise
