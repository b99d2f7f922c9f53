"""The files that the save nodes have written, so that a deleted one is saved again and no other is saved twice."""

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
    """The prefix's deleted files, which make ComfyUI run the node again. None is a prefix from another node."""
    return [str(path) for path, own in _prefixes.items() if prefix in (own, None) and not path.exists()]
