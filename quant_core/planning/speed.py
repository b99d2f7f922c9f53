"""Estimates the time of one call of a model from its shapes. Plans use this estimate, and never a timing.

The figures are round numbers for a typical device of each class. Only the ratios between plans are used.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from ..families import GENERIC
from .allocation import Choice
from .formats import INT8, LOW_RANK, W3A8, W4A8, W5A8, W6A8
from .model import Model
from .plan import KEEP, Layer

STREAMED_BYTES_A_SECOND = 12e9
"""The speed of copying weights from pinned RAM to a GPU."""
_EXPANSION_BYTES = {W3A8.method: 50, W4A8.method: 30, W5A8.method: 76, W6A8.method: 69}
"""The bytes of memory traffic per weight and call, for a rung that has no kernel and is unpacked in plain torch."""
_DECODING_BYTES = 8
"""The same for any other format."""
_FAST_KERNEL_GAIN = 2


@dataclass(frozen=True)
class AvailableMemory:
    """The memory for a model's weights while it runs. It is based on total, not free, memory, so it never varies."""

    is_card: bool
    total: int
    """The total VRAM or, without a GPU, the total RAM."""
    weights: int
    """The part of that which is left for the weights while sampling."""
    ram: int = 0
    """With a GPU, the RAM that the system and the text encoder leave for offloaded weights."""

    @property
    def flops_and_bandwidth(self) -> tuple[float, float]:
        """Half-precision FLOPS and bytes per second. By its VRAM, a GPU counts as an RTX 3060, 4070 Ti or 4090."""
        if not self.is_card:
            return 2e12, 100e9
        if self.total < 13 << 30:
            return 25e12, 300e9
        return (80e12, 600e9) if self.total < 17 << 30 else (160e12, 850e9)


def token_layers(model: Model) -> list[Layer]:
    """The Linear layers that see every token. The others are often the widest, but cost next to nothing to run."""
    pattern = (model.family or GENERIC).layers_without_picture
    return [layer for layer in model.layers if not layer.is_table and not re.search(pattern, layer.name)]


@dataclass(frozen=True)
class StepTimeModel:
    """Estimates how long one call of a model takes under a plan."""

    model: Model
    memory: AvailableMemory
    tokens: int
    fast_methods: Collection[str]
    """The methods that have a fast kernel on the device."""
    as_fast_as_int8: Collection[str] = ()
    """The layers that have 8 bits already, and that run as fast as int8 if they are left as they are."""

    @cached_property
    def _products(self) -> dict[str, float]:
        """The FLOPs of each layer's matrix multiplication."""
        return {layer.name: 2.0 * self.tokens * math.prod(layer.shape) for layer in token_layers(self.model)}

    @cached_property
    def _attention(self) -> float:
        """The operations in all blocks' attention, which no format changes."""
        blocks = {match[0] for name in self._products if (match := re.match(r".*?\.\d+\.", name))}
        widths = Counter(min(layer.shape) for layer in token_layers(self.model))
        return 4.0 * self.tokens**2 * len(blocks) * max(widths, key=widths.__getitem__, default=0)

    @cached_property
    def _weights(self) -> dict[str, int]:
        return {layer.name: math.prod(layer.shape) for layer in self.model.layers if not layer.is_table}

    def streamed(self, size: int) -> int:
        return max(0, size - self.memory.weights) if self.memory.is_card else 0

    def seconds(self, chosen: Mapping[str, Choice], size: int) -> float:
        """Return the time of a call. Offloaded weights are copied during the computation, so the longer one counts."""
        operations, traffic = self._attention + sum(self._products.values()), 0.0
        for name, choice in chosen.items():
            stays_in_8_bits = choice.rule.method == KEEP and name in self.as_fast_as_int8
            if (INT8.method if stays_in_8_bits else choice.rule.method) in self.fast_methods:
                operations -= self._products.get(name, 0) * (1 - 1 / _FAST_KERNEL_GAIN)
            elif choice.rule.method not in (KEEP, LOW_RANK):
                traffic += self._weights.get(name, 0) * _EXPANSION_BYTES.get(choice.rule.method, _DECODING_BYTES)
        flops, bandwidth = self.memory.flops_and_bandwidth
        return max(operations / flops + traffic / bandwidth, self.streamed(size) / STREAMED_BYTES_A_SECOND)
