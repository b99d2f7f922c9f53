"""Computes digests of tensors, files and plain data, and checks that a file has not changed."""

import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path

import torch
from blake3 import blake3
from torch import Tensor

from ..errors import QuantError
from ..sources.base import release_pages
from ..support.cancel import check_cancel

_PIECE = 16 << 20


def key_for(description: object) -> str:
    return blake3(json.dumps(description, sort_keys=True, default=str).encode()).hexdigest(20)


def tensor_digest(tensor: Tensor) -> str:
    digest = blake3(f"{tensor.dtype} {tuple(tensor.shape)}".encode(), max_threads=blake3.AUTO)
    if tensor.numel():
        for piece in tensor.detach().contiguous().reshape(-1).view(torch.uint8).split(_PIECE):
            digest.update(piece.cpu().numpy().data)
    return digest.hexdigest()


def version_of(status: os.stat_result) -> tuple[int, ...]:
    """Outside Windows, `st_ctime` also shows a write after which the file's date was put back."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_digest(path: Path) -> str:
    """Reads the whole file once in each process, and again only if the file changes."""
    return _digest_of_version(path, version_of(path.stat()))


@functools.lru_cache(maxsize=4096)
def _digest_of_version(path: Path, version: tuple[int, ...]) -> str:
    digest = blake3(max_threads=blake3.AUTO)
    with path.open("rb") as file:
        while piece := file.read(_PIECE):
            check_cancel()
            digest.update(piece)
    return digest.hexdigest()


def changed_while_read(what: str) -> QuantError:
    return QuantError(
        f"{what} changed while it was being read, so the result was discarded. Wait until the file is complete, and "
        "run again."
    )


class SourceFiles:
    """Remembers the state of the files that a model is about to be memory-mapped from, to detect changes."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._versions = {path: version_of(path.stat()) for path in paths}
        self.paths = list(self._versions)

    def check(self) -> None:
        """A mapping shows whatever is written to its file, so a result made meanwhile would mix two models."""
        for path, version in self._versions.items():
            if path.exists() and version_of(path.stat()) != version:
                raise changed_while_read(path.name)

    def release_pages(self) -> None:
        release_pages(self.paths)
