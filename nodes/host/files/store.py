"""Where the results of the long jobs live: in files, so that they cost no private RAM and outlive the node cache."""

import contextlib
import functools
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import comfyui_version
import folder_paths

from quant_core.checkpoints.cache import Cache
from quant_core.checkpoints.files import write_file
from quant_core.checkpoints.identity import key_for
from quant_core.checkpoints.parts import NotWritten
from quant_core.support.heap import trim_heap
from quant_core.support.libraries import versions

T = TypeVar("T")
FORMAT = 2
"""Raise it with any change to what a job computes, or to how an entry stores that."""
TEMP_LIMIT, DISK_RESERVE = 64 << 30, 10 << 30
CACHE_LIMIT = 40 << 30
_FOLDER = "quant_core_cache"


def cache_folder() -> Path:
    """extra_model_paths.yaml may name another."""
    if _FOLDER in folder_paths.folder_names_and_paths:
        return Path(folder_paths.get_folder_paths(_FOLDER)[0])
    return Path(folder_paths.models_dir) / _FOLDER


def default_cache() -> Cache:
    """Its limit is no less than the folder holds, since a cache node elsewhere may allow more."""
    held = sum(path.stat().st_size for path in cache_folder().glob("*.safetensors"))
    return Cache(cache_folder(), max(CACHE_LIMIT, held), DISK_RESERVE)


def temp_store() -> Cache:
    return Cache(Path(folder_paths.get_temp_directory()) / "quant_core", TEMP_LIMIT, DISK_RESERVE)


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

    def _key(self) -> str:
        return key_for([FORMAT, comfyui_version.__version__, versions(), self.identity or uuid.uuid4()])

    def _in(self, store: Cache, key: str) -> tuple[T, Path, bool]:
        with store.locked(key):
            found = store.find(key)
            path, notes = found or store.add(key, self.size(), self.write)
            if not found:
                trim_heap()
            return self.read(path, notes), path, found is not None

    def find(self, *stores: Cache) -> Kept[T] | None:
        """The result, if one of the stores has it already."""
        key = self._key()
        for store in stores:
            with contextlib.suppress(NotWritten), store.locked(key):
                if found := store.find(key):
                    return Kept(self.read(*found), found[0], [], [])
        return None

    def run(self, cache: Cache | None) -> Kept[T]:
        """In the cache, or else in ComfyUI's temp folder, or else in RAM."""
        key, warnings = self._key(), []
        if cache and self.identity is None:
            warnings.append(
                f"the {self.subject} was not cached. It depends on a patch that cannot be told from others."
            )
        elif cache:
            try:
                value, path, found = self._in(cache, key)
            except NotWritten as refusal:
                warnings.append(f"the {self.subject} was not cached. {refusal}")
            else:
                state = "loaded from the disk cache" if found else "saved for the next start"
                return Kept(value, path, [f"Cache: {state}."], [])
        try:
            value, path, found = self._in(temp_store(), key)
        except NotWritten as refusal:
            warnings.append(f"the {self.subject} is held in RAM, as ComfyUI's temp folder cannot take it. {refusal}")
        else:
            state = "found again" if found else "written"
            return Kept(value, path, [f"Kept: {state} in ComfyUI's temp folder."], warnings)
        return Kept(self.in_ram(), None, [], warnings)


def note_job(identity: object, work: Callable[[], Any]) -> Job[Any]:
    """For a result that is small, and plain data. `work` must run no other job, which might wait for the same lock."""
    result = functools.cache(work)

    def write(path: Path) -> Any:
        notes = result()
        write_file(path, {}, {})
        return notes

    return Job("plan", identity, lambda: 0, write, lambda _, notes: notes, result)
