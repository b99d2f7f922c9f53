"""The store's folder of entries, which has a size limit and evicts entries. Several processes may share it."""

import contextlib
import gc
import json
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..checkpoints.parts import NotWritten, remove_stale_parts
from ..errors import QuantError, format_size
from ..support.cancel import check_cancel
from .digests import file_digest
from .entry import Entry

DISK_RESERVE = 10 << 30
"""The bytes of the disk that a store leaves free."""
_ONE_WORKFLOW = 64 << 30
"""The default limit is at least this if the disk allows: two large models, their encoder and their calibrations."""
_SETTINGS = "limit.json"


@dataclass(frozen=True)
class Store:
    """A folder of cached results. A `fixed_limit` other than 0 overrides the limit that is saved in the folder."""

    folder: Path
    fixed_limit: int = 0

    @contextlib.contextmanager
    def locked(self, name: str = "folder") -> Iterator[None]:
        """Lock a key from `find` to `put`. Another process that wants the same result waits, and then finds it."""
        lock = FileLock(self.folder / "locks" / name)
        with refusing():
            (self.folder / "locks").mkdir(parents=True, exist_ok=True)
            while not lock.is_locked:
                check_cancel()
                with contextlib.suppress(Timeout):
                    lock.acquire(timeout=0.5)
        try:
            yield
        finally:
            lock.release()

    def entries(self) -> list[Entry]:
        """The most recently used comes first."""
        files = {path.with_suffix(".safetensors") for path in self.folder.glob("*.*")}
        return sorted(filter(None, map(Entry.read, files)), key=lambda entry: -entry.last_use)

    def _free(self) -> int:
        existing = next((folder for folder in (self.folder, *self.folder.parents) if folder.exists()), None)
        return shutil.disk_usage(existing).free if existing else 0  # On Windows, a whole drive may be missing.

    def _used(self) -> int:
        return sum(entry.size for entry in self.entries())

    def chosen_limit(self) -> int:
        """The limit that was set for the folder, or 0."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            return self.fixed_limit or int(json.loads((self.folder / _SETTINGS).read_bytes())["bytes"])
        return 0

    def limit(self) -> int:
        """Return the limit that was set, or else half of the space that other files leave, or one workflow's need."""
        space = self._free() + self._used()
        return self.chosen_limit() or max(space // 2, min(_ONE_WORKFLOW, space - DISK_RESERVE))

    def set_limit(self, size: int) -> None:
        with self.locked(), refusing():
            (self.folder / _SETTINGS).write_text(json.dumps({"bytes": size}), encoding="utf-8")

    def find(self, key: str, serves: Callable[[dict[str, Any]], bool] = lambda notes: True) -> Entry | None:
        """Return an undamaged entry with this key whose notes pass `serves`. It is held while the caller has it."""
        for entry in (entry for entry in self.entries() if entry.key == key and serves(entry.notes)):
            with self.locked(), refusing():
                entry.hold()
            with refusing():
                if entry.path.is_file() and file_digest(entry.path) == entry.digest:
                    return entry
                entry.retire()
        return None

    def _to_evict(self, excess: int, workflow: Collection[str]) -> list[Entry]:
        """Choose the unusable entries, and then those that are quickest to make again, to free `excess` bytes."""
        if excess > 0:
            gc.collect()  # A model that ComfyUI has dropped may lie in a reference cycle.
        entries = self.entries()
        # The latest entry of each node in the workflow must stay, as must the entries that are in use.
        latest = {entry.node: entry for entry in reversed(entries) if entry.key and entry.node in workflow}
        unused = [entry for entry in entries if entry not in latest.values() and not entry.is_held()]
        evicted = sorted(unused, key=lambda entry: (entry.seconds, entry.last_use))
        # Start from all the others, and spare the costliest for as long as enough is still freed.
        spare = sum(entry.size for entry in evicted) - excess
        for entry in reversed(evicted.copy()):
            if entry.key and entry.size <= spare:
                evicted.remove(entry)
                spare -= entry.size
        return evicted

    def _excess(self, size: int) -> int:
        return max(self._used() + size - self.limit(), size + DISK_RESERVE - self._free())

    def require_room(self, size: int, workflow: Collection[str] = ()) -> None:
        """Raise unless evicting could make room for this many bytes. The entries of `workflow`'s nodes must stay."""
        with self.locked(), refusing():
            remove_stale_parts(self.folder)
            excess = self._excess(size)
            freed = sum(entry.size for entry in self._to_evict(excess, workflow))
            if excess <= freed:
                return
            if size + DISK_RESERVE > self._free() + freed:
                raise NotWritten(
                    f"It needs {format_size(size)}, and the disk has {format_size(self._free())} free, of which "
                    f"{format_size(DISK_RESERVE)} must stay free. Free some disk space."
                )
            raise NotWritten(
                f"It needs {format_size(size)}. The folder's limit is {format_size(self.limit())}, and loaded models "
                f"and this workflow use {format_size(self._used() - freed)} of that."
            )

    def evict(self, excess: int, workflow: Collection[str], evicted: list[tuple[str, int]]) -> None:
        with self.locked():
            for entry in self._to_evict(excess, workflow):
                with contextlib.suppress(OSError):  # Windows deletes no file that another program has open.
                    size = entry.size
                    entry.delete()
                    if size:
                        evicted.append((entry.name, size))

    def put(
        self,
        key: str,
        label: str,
        size: int,
        write: Callable[[Path], dict[str, Any]],
        started: float,
        workflow: Collection[str],
        evicted: list[tuple[str, int]],
    ) -> Entry:
        """`write` makes a file of about `size` bytes and returns its notes. The work began at the time `started`.

        Other entries are evicted once this one is complete, unless the disk cannot hold it beside them. Their names
        and sizes are added to `evicted`.
        """
        self.require_room(size, workflow)
        with self.locked(), refusing():
            entry = Entry.named(self.folder, label).hold()
        if (lacking := size + DISK_RESERVE // 5 - self._free()) > 0:
            self.evict(lacking, workflow, evicted)
        entry.notes = json.loads(json.dumps(write(entry.path)))
        with refusing():
            entry.key, entry.seconds, entry.digest = key, time.time() - started, file_digest(entry.path)
            entry.save()
            self.evict(self._excess(0), workflow, evicted)
        return entry

    def remove(self, entry: Entry) -> None:
        gc.collect()
        with self.locked(), contextlib.suppress(OSError):
            if not entry.is_held():
                return entry.delete()
        raise QuantError(f"{entry.name} is in use, so it was not removed. Restart ComfyUI, and remove it first.")


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Turn an OSError into NotWritten, so that the caller can try another store."""
    try:
        yield
    except OSError as error:
        raise NotWritten(f"Its folder cannot be used: {error.strerror}. Check the folder's permissions.") from error
