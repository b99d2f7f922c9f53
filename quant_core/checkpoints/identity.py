"""Tell one version of a file or a tensor from another, in far less time than quantizing it takes."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..errors import QuantError
from ..sources.base import release_pages

_SAMPLES, _SAMPLE_BYTES = 16, 256
_WORDS = 2048
_FACTORS = np.frombuffer(hashlib.shake_128(b"quant_core").digest(8 * _WORDS), np.int64) | 1
"""One for each place in a block. Plain sums would not tell a mask from its mirror image."""


def key_for(description: object) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True, default=str).encode()).hexdigest()[:40]


def fingerprint(path: Path) -> list[object]:
    """A file's size and date, and 64 samples of its content."""
    status, samples = path.stat(), hashlib.sha256()
    with path.open("rb") as file:
        for index in range(64):
            file.seek(status.st_size * index // 64)
            samples.update(file.read(1 << 14))
    return [status.st_size, status.st_mtime_ns, samples.hexdigest()]


def tensor_digest(tensor: Tensor, whole: bool = True) -> str:
    """From samples of its bytes and, if `whole`, from sums that every byte enters twice."""
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    blocks = len(data) // (8 * _WORDS)
    pieces = [data[blocks * 8 * _WORDS :]]
    if blocks:
        pieces += [data[len(data) * index // _SAMPLES :][:_SAMPLE_BYTES] for index in range(_SAMPLES)]
    if blocks and whole:
        data = data.clone() if data.storage_offset() % 8 or data.data_ptr() % 8 else data
        words = data[: blocks * 8 * _WORDS].view(torch.int64).view(blocks, _WORDS)
        pieces.append(words.sum(0).view(torch.uint8))
        digest.update(np.einsum("ij,j->i", words.cpu().numpy(), _FACTORS).data)
    digest.update(torch.cat(pieces).cpu().numpy().data)
    return digest.hexdigest()


class SourceFiles:
    """The files that a mapped model depends on, as they are now."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = list(paths)
        self.versions = self._versions()
        """None if one cannot be read."""

    def _versions(self) -> list[object] | None:
        try:
            return [[str(path.resolve()), *fingerprint(path)] for path in self.paths]
        except OSError:
            return None

    def check(self) -> None:
        """A mapping shows what is written to its file, so a result made meanwhile would mix two models.

        It outlives the file's deletion, which is how a cache may make room.
        """
        for path, version in zip(self.paths, self.versions or (), strict=False):
            if path.exists() and SourceFiles([path]).versions != [version]:
                raise QuantError(
                    f"{path.name} changed while it was being read, so the result was dropped. "
                    "Wait until the file is complete, and run again."
                )

    def release_pages(self) -> None:
        release_pages(self.paths)
