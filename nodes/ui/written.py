"""Remembers the files that the save nodes wrote, so that a deleted file is saved again and no other is duplicated."""

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..host.files.patcher_saving import SaveResult

_saved: weakref.WeakKeyDictionary[Any, dict[str, SaveResult]] = weakref.WeakKeyDictionary()
"""What was saved under each prefix, for each model or calibration that is still alive."""
_prefixes: dict[Path, str] = {}


def save(write: Callable[[Any, str], SaveResult], source: Any, prefix: str) -> SaveResult:
    earlier = _saved.setdefault(source, {})
    if prefix not in earlier or not all(path.exists() for path in earlier[prefix].files):
        earlier[prefix] = write(source, prefix)
        _prefixes.update(dict.fromkeys(earlier[prefix].files, prefix))
    return earlier[prefix]


def fingerprint(prefix: str | None) -> list[str]:
    """The deleted files of this prefix. When the list changes, ComfyUI runs the save node again.

    `prefix` is None if it is linked from another node. All deleted files count then.
    """
    return [str(path) for path, own in _prefixes.items() if prefix in (own, None) and not path.exists()]
