"""Where a file came from, for its header. It holds names and hashes, and never a path or a prompt."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..sources.folders import files_of
from ..support.cancel import check_cancel

_PIECE = 1 << 22


def source_of(path: Path, advance: Callable[[float], object] | None = None) -> dict[str, Any]:
    """Its name and SHA-256, as a hub shows it. A model in several files has one for each, and that of those joined.

    Without `advance` nothing is read, and the hashes only hold their places in a header that is being sized.
    """
    files = [file for file in files_of(path) if file.suffix.lower() != ".json"]
    total, done, hashes = max(1, sum(file.stat().st_size for file in files)), 0, {}
    for file in sorted(files):
        digest = hashlib.sha256()
        with file.open("rb") as stream:
            while advance and (piece := stream.read(_PIECE)):
                check_cancel()
                digest.update(piece)
                advance((done := done + len(piece)) / total)
        hashes[file.name] = digest.hexdigest()
    whole = "".join(hashes.values())
    name = Path(os.path.normpath(path.absolute())).name
    if len(hashes) == 1:
        return {"name": name, "sha256": whole}
    return {"name": name, "sha256": hashlib.sha256(whole.encode()).hexdigest(), "files": hashes}
