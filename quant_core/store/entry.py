"""An entry of the store: a safetensors file, and beside it a JSON record of what the file holds."""

import contextlib
import json
import re
import uuid
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from .digests import key_for

_OWN_NAME = re.compile(r".*\.qc-[0-9a-f]{8}")
_NAME_OF_RELEASE_0_1 = re.compile(r"[0-9a-f]{40}")
_RECORDED = ("key", "digest", "seconds", "node", "notes")


@dataclass(eq=False)
class Entry:
    """One cached result. All fields but `path` are saved in its JSON record."""

    path: Path
    key: str = ""
    """The digest of its inputs. It is empty if the entry is unusable: unfinished, damaged, replaced or too old."""
    digest: str = ""
    """The digest of the file."""
    seconds: float = 0.0
    """How long it took to make."""
    node: str = ""
    """The node of a workflow that used it last."""
    notes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def named(cls, folder: Path, label: str) -> "Entry":
        """A new entry, with as much of the label in its name as every file system takes."""
        readable = re.sub(r"[^\w.-]+", "_", label)[-60:].lstrip("._")
        return cls(folder / f"{readable}.qc-{uuid.uuid4().hex[:8]}.safetensors")

    @classmethod
    def read(cls, path: Path) -> "Entry | None":
        """None if the store did not write this file."""
        record: Any = None
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if _OWN_NAME.fullmatch(path.stem) or _NAME_OF_RELEASE_0_1.fullmatch(path.stem):
                record = json.loads(path.with_suffix(".json").read_bytes())
                if record["check"] == key_for(record["entry"]):
                    return cls(path, **record["entry"])
        is_of_release_0_1 = isinstance(record, dict) and record.keys() == {"check", "notes"}
        return cls(path) if is_of_release_0_1 or _OWN_NAME.fullmatch(path.stem) else None

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.is_file() else 0

    @property
    def last_use(self) -> float:
        record = self.path.with_suffix(".json")
        return record.stat().st_mtime if record.exists() else 0.0

    def save(self) -> None:
        """Write the record. Its date is the entry's last use."""
        entry = json.loads(json.dumps({name: getattr(self, name) for name in _RECORDED}))
        draft = self.path.with_suffix(".new")
        draft.write_text(json.dumps({"check": key_for(entry), "entry": entry}), encoding="utf-8")
        draft.replace(self.path.with_suffix(".json"))

    def retire(self) -> None:
        """Mark the entry as unusable. It is deleted when the next entry is stored."""
        self.key = ""
        self.save()

    def delete(self) -> None:
        for suffix in (".safetensors", ".json", ".new"):
            self.path.with_suffix(suffix).unlink(missing_ok=True)

    def hold(self) -> "Entry":
        """Mark the entry as in use, for every process, until this object is freed."""
        lock = FileLock(self.path.parent / "locks" / f"{self.name[-8:]}.{uuid.uuid4().hex[:8]}", thread_local=False)
        lock.acquire()
        weakref.finalize(self, _release, lock)
        return self

    def is_held(self) -> bool:
        for path in (self.path.parent / "locks").glob(f"{self.name[-8:]}.*"):
            lock = FileLock(path)
            try:
                lock.acquire(timeout=0)
            except OSError:
                return True
            _release(lock)  # The process that held it was killed.
        return False


def _release(lock: Any) -> None:
    with contextlib.suppress(OSError):
        lock.release()
        Path(lock.lock_file).unlink()
