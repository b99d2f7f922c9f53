"""What programs put in front of a model's keys."""

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

T = TypeVar("T")
CHECKPOINT = "model.diffusion_model."
"""Of the diffusion model in an all-in-one file."""
PATCHER = "diffusion_model."
"""Of the diffusion model in a MODEL."""
_COUNTED, _FALLBACK = (CHECKPOINT, "model.model.", "net."), "model."
KEY_PREFIXES = (*_COUNTED, PATCHER, _FALLBACK, "transformer.", "unet.", "")
"""Each stands before any that it begins with."""
_WRAPPER = re.compile(r"^(.*\.)?(diffusion_model|transformer)\.")


def behind(prefix: str, values: Mapping[str, T]) -> dict[str, T]:
    """The entries whose keys have the prefix, under the rest of each key."""
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def tails(name: str) -> list[str]:
    """The name itself, and then the name less each prefix that it has."""
    return [name.removeprefix(prefix) for prefix in reversed(KEY_PREFIXES) if name.startswith(prefix)]


def without_wrapper(name: str) -> str:
    """A layer's name within its own diffusion model or text encoder."""
    return _WRAPPER.sub("", name)


def stock_prefix(keys: Collection[str]) -> str:
    """The prefix that Load Diffusion Model strips from a file. It drops every key that lacks it."""
    counts = {prefix: sum(key.startswith(prefix) for key in keys) for prefix in _COUNTED}
    if max(counts.values()) > 5:
        return max(counts, key=counts.__getitem__)
    return _FALLBACK if any(key.startswith(_FALLBACK) for key in keys) else ""


def protective_prefix(keys: Collection[str]) -> str:
    """What to put in front of a model's keys, if ComfyUI would mistake their own beginnings for a prefix."""
    return CHECKPOINT if stock_prefix(keys) else ""
