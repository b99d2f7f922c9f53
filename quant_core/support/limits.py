"""Limits on what a file may declare. Each is far above any real model, and is checked before anything is allocated."""

from collections.abc import Sequence

HEADER_BYTES = 100 * 1000 * 1000
"""The largest header, shard index or config.json. This is also the limit of safetensors itself."""
TENSORS = 200_000
SIDE = 1 << 31
ELEMENTS = 1 << 36
EMPTY_ELEMENTS = 1 << 16
"""The limit on the other dimensions of an empty tensor, which the file's size does not bound."""
DIMENSIONS = 8
REUSE = 8
"""How many times the file's size its tensors may add up to. Tied weights share their bytes."""
MARKER_BYTES = 1 << 16
"""The largest tensor that holds JSON."""
METADATA_VALUES = 4_000_000
"""The most values in a GGUF file's metadata. The largest tokenizers have about a million."""


def check_count(count: int) -> None:
    if count > TENSORS:
        raise ValueError(f"it declares {count} tensors, and the limit is {TENSORS}")


def check_total(declared: int, file_size: int) -> None:
    if declared > REUSE * file_size + MARKER_BYTES:
        raise ValueError(f"its tensors declare {declared} bytes, and the file holds {file_size}")


def check_shape(name: str, shape: Sequence[int]) -> None:
    elements = 1
    for side in shape[: DIMENSIONS + 1]:
        elements *= max(side, 1)
    limit = EMPTY_ELEMENTS if 0 in shape else ELEMENTS
    if len(shape) > DIMENSIONS or elements > limit or any(not 0 <= side <= SIDE for side in shape):
        raise ValueError(f"{name} declares the shape {tuple(shape[: DIMENSIONS + 1])}, which is past the limits")
