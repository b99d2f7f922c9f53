"""Describe the original model for a saved file's header, by names and hashes and never by a path or a prompt."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..sources.folders import files_of
from ..support.cancel import check_cancel

_CHUNK_BYTES = 1 << 22


def source_of(path: Path, advance: Callable[[float], object] | None = None) -> dict[str, Any]:
    """Return a model's name and SHA-256. A sharded model has a hash for each file, and a hash of those hashes.

    Without `advance` nothing is read, and the hashes are placeholders that serve to compute a header's size.
    """
    files = [file for file in files_of(path) if file.suffix.lower() != ".json"]
    total, done, hashes = max(1, sum(file.stat().st_size for file in files)), 0, {}
    for file in sorted(files):
        digest = hashlib.sha256()
        with file.open("rb") as stream:
            while advance and (piece := stream.read(_CHUNK_BYTES)):
                check_cancel()
                digest.update(piece)
                advance((done := done + len(piece)) / total)
        hashes[file.name] = digest.hexdigest()
    whole = "".join(hashes.values())
    name = Path(os.path.normpath(path.absolute())).name
    if len(hashes) == 1:
        return {"name": name, "sha256": whole}
    return {"name": name, "sha256": hashlib.sha256(whole.encode()).hexdigest(), "files": hashes}
