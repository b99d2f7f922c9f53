"""Where the results of the long jobs live: in files, so that they cost no private RAM and outlive the node cache."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import comfyui_version
import folder_paths

from quant_core.checkpoints.cache import Cache
from quant_core.checkpoints.identity import key_for
from quant_core.checkpoints.parts import NotWritten
from quant_core.support.libraries import versions

T = TypeVar("T")
FORMAT = 1
"""Raise it with any change to what a job computes, or to how an entry stores that."""
TEMP_LIMIT, DISK_RESERVE = 64 << 30, 10 << 30
_FOLDER = "quant_core_cache"


def cache_folder() -> Path:
    """extra_model_paths.yaml may name another."""
    if _FOLDER in folder_paths.folder_names_and_paths:
        return Path(folder_paths.get_folder_paths(_FOLDER)[0])
    return Path(folder_paths.models_dir) / _FOLDER


@dataclass(frozen=True)
class Kept(Generic[T]):
    value: T
    path: Path | None
    facts: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Job(Generic[T]):
    subject: str
    identity: object
    """All that the result depends on. None if that cannot be told, so that it is never found again."""
    size: Callable[[], int]
    write: Callable[[Path], Any]
    """Computes the result into a file, and returns notes."""
    read: Callable[[Path, Any], T]
    in_ram: Callable[[], T]

    def _in(self, store: Cache, key: str) -> tuple[T, Path, bool]:
        with store.locked(key):
            found = store.find(key)
            path, notes = found or store.add(key, self.size(), self.write)
            return self.read(path, notes), path, found is not None

    def run(self, cache: Cache | None) -> Kept[T]:
        """In the cache, or else in ComfyUI's temp folder, or else in RAM."""
        key = key_for([FORMAT, comfyui_version.__version__, versions(), self.identity or uuid.uuid4()])
        warnings = []
        if cache and self.identity is None:
            warnings.append(
                f"the {self.subject} was not cached. It depends on a patch that cannot be told from others."
            )
        elif cache:
            try:
                value, path, found = self._in(cache, key)
                return Kept(
                    value,
                    path,
                    [f"Cache: {'loaded from the disk cache' if found else 'saved for the next start'}."],
                    [],
                )
            except NotWritten as refusal:
                warnings.append(f"the {self.subject} was not cached. {refusal}")
        try:
            value, path, found = self._in(
                Cache(Path(folder_paths.get_temp_directory()) / "quant_core", TEMP_LIMIT, DISK_RESERVE), key
            )
        except NotWritten as refusal:
            warnings.append(f"the {self.subject} is held in RAM, as ComfyUI's temp folder cannot take it. {refusal}")
        else:
            return Kept(
                value, path, [f"Kept: {'found again' if found else 'written'} in ComfyUI's temp folder."], warnings
            )
        return Kept(self.in_ram(), None, [], warnings)
