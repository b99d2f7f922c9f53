"""The prefixes that programs put in front of a model's keys."""

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

T = TypeVar("T")
CHECKPOINT = "model.diffusion_model."
"""The prefix of the diffusion model in an all-in-one file."""
PATCHER = "diffusion_model."
"""The prefix of the diffusion model in a MODEL."""
_COUNTED, _FALLBACK = (CHECKPOINT, "model.model.", "net."), "model."
KEY_PREFIXES = (*_COUNTED, PATCHER, _FALLBACK, "transformer.", "unet.", "")
"""All known prefixes. Each comes before any shorter one that it begins with."""
_WRAPPER = re.compile(r"^(.*\.)?(diffusion_model|transformer)\.")


def behind(prefix: str, values: Mapping[str, T]) -> dict[str, T]:
    """Return the entries whose keys have the prefix, with the prefix removed."""
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def tails(name: str) -> list[str]:
    """Return the name itself, and then the name without each known prefix that it has."""
    return [name.removeprefix(prefix) for prefix in reversed(KEY_PREFIXES) if name.startswith(prefix)]


def without_wrapper(name: str) -> str:
    """Return a layer's name within its own diffusion model or text encoder."""
    return _WRAPPER.sub("", name)


def stock_prefix(keys: Collection[str]) -> str:
    """Return the prefix that Load Diffusion Model strips from a file. That loader drops every key without it."""
    counts = {prefix: sum(key.startswith(prefix) for key in keys) for prefix in _COUNTED}
    if max(counts.values()) > 5:
        return max(counts, key=counts.__getitem__)
    return _FALLBACK if any(key.startswith(_FALLBACK) for key in keys) else ""


def protective_prefix(keys: Collection[str]) -> str:
    """Return a prefix to add to a model's keys if ComfyUI would mistake their own start for a prefix, or else ""."""
    return CHECKPOINT if stock_prefix(keys) else ""
