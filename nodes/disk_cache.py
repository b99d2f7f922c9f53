"""The Quantized Model Cache node, which lists the disk cache, sets its limit and passes it to other nodes."""

import time
from typing import Any

from comfy_api.latest import io

from quant_core.checkpoints.parts import NotWritten
from quant_core.errors import format_size
from quant_core.store.folder import Store

from .host.files.store import cache_store
from .host.workflow import running_prompt
from .ui import inputs

UNSET_GB = 40.0
"""The widget's default. Most saved workflows hold it without the user having chosen it, so it changes no limit."""


def _listing(store: Store) -> list[str]:
    entries, how = store.entries(), "set by size_gb" if store.chosen_limit() else "chosen to suit the free disk space"
    used = sum(entry.size for entry in entries)
    lines = [f"The cache holds {format_size(used)}. Its limit is {format_size(store.limit())}, {how}."]
    for entry in (entry for entry in entries if entry.size):
        last_use = time.strftime("last used %Y-%m-%d %H:%M", time.localtime(entry.last_use))
        lines.append(f"{entry.name}: {format_size(entry.size)}, {last_use if entry.key else 'no longer usable'}")
    return lines


def _remove(store: Store, typed: str) -> str:
    """Delete the entry that the text names. The text may be a whole line of the list.

    An unknown name is no error, because the name stays in the widget after its entry has been deleted.
    """
    for entry in store.entries():
        if entry.name.rpartition(".")[2] in typed.lower():
            size = entry.size
            store.remove(entry)
            return f"Removed {entry.name} ({format_size(size)})."
    return "Nothing was removed: no entry has the name in remove. Copy a whole name from the list."


class DiskCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreDiskCache",
            display_name="Quantized Model Cache",
            category=inputs.CATEGORY,
            description="Caches quantized models and calibrations on disk for the next start, and lists the cache.",
            search_aliases=["disk cache", "quantization cache"],
            inputs=[
                io.Float.Input(
                    "size_gb",
                    default=UNSET_GB,
                    min=0.0,
                    max=100_000.0,
                    step=0.001,
                    round=False,
                    tooltip="The size limit of models/quant_core_cache in GiB, for all workflows. The default of 40 "
                    "leaves the current limit as it is. 0 chooses a limit from the free disk space.",
                ),
                io.String.Input(
                    "remove",
                    default="",
                    optional=True,
                    tooltip="To delete a cached result, paste its name from the list here.",
                ),
            ],
            hidden=[io.Hidden.unique_id],
            outputs=[inputs.Cache.Output("cache", tooltip="For the nodes that quantize or calibrate.")],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, size_gb: float = UNSET_GB, remove: str = "") -> io.NodeOutput:
        store, limit = cache_store(), inputs.size_or_zero(size_gb)
        done = [_remove(store, remove)] if remove.strip() else []
        if size_gb != UNSET_GB:
            try:
                store.set_limit(limit)
            except NotWritten as refusal:  # This is no error, because later nodes can work without a cache.
                done.append(f"Warning: the new limit could not be saved, so the old one still applies. {refusal}")
        return io.NodeOutput(store, ui={"text": ["\n".join([*done, *_listing(store)])]})

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> list[str]:
        """An unconnected node runs again when its list changes. A connected one does not: that would rerun the rest."""
        link = [getattr(cls.hidden, "unique_id", None), 0]
        is_connected = any(link in node["inputs"].values() for node in running_prompt().values())
        return [] if is_connected else _listing(cache_store())
