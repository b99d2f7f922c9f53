"""Disk Cache."""

import math

from comfy_api.latest import io

from quant_core.checkpoints.cache import Cache
from quant_core.errors import QuantError

from .host.files.store import cache_folder
from .ui import inputs


class DiskCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreDiskCache",
            display_name="Quantized Model Cache",
            category=inputs.CATEGORY,
            description="Keeps quantized models and calibrations on disk, so that the next start is a plain load.",
            search_aliases=["disk cache", "quantization cache"],
            inputs=[
                io.Float.Input(
                    "size_gb",
                    default=40.0,
                    min=0.0,
                    max=100_000.0,
                    step=0.001,
                    round=False,
                    tooltip="The most that models/quant_core_cache may hold, in GiB. The least recently used go first.",
                )
            ],
            outputs=[inputs.Cache.Output("cache", tooltip="For the nodes that quantize or calibrate.")],
        )

    @classmethod
    def execute(cls, size_gb: float = 40.0) -> io.NodeOutput:
        if not math.isfinite(size_gb) or size_gb < 0:
            raise QuantError(f"size_gb cannot be {size_gb}. Give the cache's limit in GiB, such as 40.")
        return io.NodeOutput(Cache(cache_folder(), int(size_gb * 2**30)))
