"""ComfyUI does not run a node again for the same inputs, so a save node has to notice that its file is gone."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(eq=False)
class _Record:
    prefix: str
    files: list[Path]
    source: Callable[[], Any]
    """What was saved, while it lives."""
    result: Any
    disturbed: bool = False
    """Another file's deletion will make this one's node run again."""


_records: list[_Record] = []
_losses: Counter[str] = Counter()


def save(write: Callable[[Any, str], T], source: Any, prefix: str) -> T:
    """Call `write`, whose result has `files`. Deleting an older file must not cost a second copy of this one."""
    for record in _records:
        if record.disturbed and record.prefix == prefix and record.source() is source and _is_whole(record):
            return record.result
    result: Any = write(source, prefix)
    _records.append(_Record(prefix, result.files, weakref.ref(source), result))
    return result


def _is_whole(record: _Record) -> bool:
    return all(path.exists() for path in record.files)


def fingerprint(prefix: str | None) -> int:
    """Changes whenever a file that was saved under the prefix has been deleted.

    A prefix that comes from another node is not known yet. It is None then, and any deleted file counts.
    """
    if lost := [record for record in _records if not _is_whole(record)]:
        _losses.update(record.prefix for record in lost)
        _records[:] = [record for record in _records if record not in lost]
        for record in _records:
            record.disturbed = True
    return _losses.total() if prefix is None else _losses[prefix]
