"""ComfyUI does not run a node again for the same inputs, so a save node has to notice that its file is gone."""

from collections import Counter
from pathlib import Path

_files: dict[str, list[Path]] = {}
_losses: Counter[str] = Counter()


def remember(prefix: str, files: list[Path]) -> None:
    _files.setdefault(prefix, []).extend(files)


def fingerprint(prefix: str) -> int:
    """Changes whenever a file that was saved under the prefix has been deleted."""
    if not all(path.exists() for path in _files.get(prefix, ())):
        _files[prefix] = []
        _losses[prefix] += 1
    return _losses[prefix]
