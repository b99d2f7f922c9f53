"""The stores in which the nodes cache long jobs. The files take no private RAM and outlive ComfyUI's node cache."""

import contextlib
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import folder_paths

from quant_core.checkpoints.parts import NotWritten
from quant_core.pipeline.run_details import Storage, StorageLocation
from quant_core.store.digests import key_for
from quant_core.store.entry import Entry
from quant_core.store.folder import Store, refusing
from quant_core.support.heap import trim_heap

from ..workflow import running_nodes

FORMAT = 3
"""Part of every key. Raise it when an entry's contents change their form or their meaning."""
TEMP_LIMIT = 64 << 30
_FOLDER = "quant_core_cache"


def cache_store() -> Store:
    """Return the permanent cache. extra_model_paths.yaml may name another folder for it."""
    if _FOLDER in folder_paths.folder_names_and_paths:
        return Store(Path(folder_paths.get_folder_paths(_FOLDER)[0]))
    return Store(Path(folder_paths.models_dir) / _FOLDER)


def temp_store() -> Store:
    return Store(Path(folder_paths.get_temp_directory()) / "quant_core", TEMP_LIMIT)


class ResultStores:
    """The stores for one run of a node: the permanent cache if one is given, and then ComfyUI's temp folder.

    A key of None means that the inputs have no reliable digest. Such a result is stored, but never found again.
    """

    def __init__(self, cache: Store | None) -> None:
        self._stores = ({StorageLocation.CACHE: cache} if cache else {}) | {StorageLocation.TEMP: temp_store()}
        self._node, others = running_nodes()
        self._other_nodes = {f"{node} {kind}" for node in others for kind in ("model", "calibration")}
        self.storage = Storage()
        """For the report: where the latest result is, and everything that was evicted or refused."""

    @staticmethod
    def full_key(key: str | None) -> str:
        return key_for([FORMAT, key])

    def discard(self, entries: Sequence[Entry]) -> None:
        """Retire these entries and delete them. An entry that is still in use is deleted later."""
        with contextlib.suppress(OSError, NotWritten):
            for entry in entries:
                entry.retire()
            for store in self._stores.values() if entries else ():
                store.evict(0, self._other_nodes, self.storage.evicted)

    @contextlib.contextmanager
    def locked(self, key: str | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(NotWritten):  # `put` will report it.
                stack.enter_context(next(iter(self._stores.values())).locked(self.full_key(key)))
            yield

    def entries(self) -> list[Entry]:
        """Return the usable entries of each store, the most recently used first. Their files are not verified."""
        return [entry for store in self._stores.values() for entry in store.entries() if entry.key]

    def has_room_for(self, size: int) -> bool:
        for store in self._stores.values():
            with contextlib.suppress(NotWritten):
                store.require_room(size, self._other_nodes)
                return True
        return False

    def _use(self, kind: str, entry: Entry, place: StorageLocation, found: bool) -> Entry:
        self.storage.place, self.storage.name, self.storage.found = place, entry.name, found
        entry.node = f"{self._node} {kind}"
        with contextlib.suppress(OSError):
            entry.save()
        return entry

    def _put_in(
        self, place: StorageLocation, kind: str, key: str, label: str, size: int, write: Any, started: float
    ) -> Entry | None:
        try:
            return self._stores[place].put(key, label, size, write, started, self._other_nodes, self.storage.evicted)
        except NotWritten as refusal:
            self.storage.refusals.append((kind, place, str(refusal)))
            return None

    def _copied_to_cache(self, kind: str, entry: Entry) -> Entry | None:
        def copy(path: Path) -> dict[str, Any]:
            with refusing():
                shutil.copyfile(entry.path, path)
            return entry.notes

        label, started = entry.name.rpartition(".")[0], time.time() - entry.seconds
        return self._put_in(StorageLocation.CACHE, kind, entry.key, label, entry.size, copy, started)

    def find(self, kind: str, key: str | None, serves: Callable[[Any], bool] = lambda notes: True) -> Entry | None:
        """Return the entry with this key whose notes pass `serves`. `kind` is "model" or "calibration".

        A result that is found in the temp folder is copied to the permanent cache, if that has room.
        """
        for place, store in self._stores.items():
            with contextlib.suppress(NotWritten):
                if key and (entry := store.find(self.full_key(key), serves)):
                    is_misplaced = place is StorageLocation.TEMP and StorageLocation.CACHE in self._stores
                    if is_misplaced and (cached := self._copied_to_cache(kind, entry)):
                        return self._use(kind, cached, StorageLocation.CACHE, False)
                    return self._use(kind, entry, place, True)
        return None

    def put(
        self, kind: str, key: str | None, label: str, size: int, write: Callable[[Path], Any], started: float
    ) -> Entry | None:
        """Store a result. Return None if no store can take it, in which case it has to stay in RAM."""
        for place in self._stores:
            if place is StorageLocation.CACHE and key is None:
                self.storage.refusals.append(
                    (
                        kind,
                        place,
                        "It depends on a patch from another node that Quant Core could not recognise in a later run.",
                    )
                )
            elif entry := self._put_in(
                place, kind, self.full_key(key or uuid.uuid4().hex), label, size, write, started
            ):
                trim_heap()
                return self._use(kind, entry, place, False)
        self.storage.place, self.storage.name, self.storage.found = StorageLocation.RAM, "", False
        return None
