"""Read and write the `quantization_config` of compressed-tensors, which gives each layer's scheme."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..comfy_format.prefixes import tails
from ..errors import Unreadable
from ..support.patterns import TimeLimitedPattern
from .base import endings

HEADER = "quantization_config"
"""The key in config.json. A single file carries the same JSON in its header under this name."""
SCHEME = "weight_scheme"
_MAX_PATTERNS = 2000


def _with_whole_numbers(group: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a group's numbers to int.

    Tools that rewrite JSON may turn 4 into 4.0 or "4", which the library accepts.
    """
    weights = dict(group["weights"])
    for name in ("num_bits", "group_size"):
        if weights.get(name) is not None:
            if not (match := re.fullmatch(r"(-?\d+)(\.0*)?", str(weights[name]))):
                raise ValueError(f"its config gives {name} as {weights[name]!r}, which is not a whole number")
            weights[name] = int(match[1])
    return {**group, "weights": weights}


class Schemes:
    """Finds the config group that describes a layer, by matching the groups' targets."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        groups = []
        if config.get("quant_method") == "fp8" and config.get("weight_block_size"):  # As transformers writes block fp8.
            groups = [
                {
                    "weights": {"type": "float", "strategy": "block", "block_structure": config["weight_block_size"]},
                    "targets": [],
                }
            ]
        elif config.get("quant_method") == "compressed-tensors":
            if config.get("transform_config"):
                raise Unreadable("it is compressed-tensors with transforms, which Quant Core does not apply")
            groups = [_with_whole_numbers(group) for group in config["config_groups"].values() if group.get("weights")]
        # As in compressed-tensors, the last group that lists a target wins. Exact names are tried first, and then the
        # patterns in alphabetical order.
        self._group_of_target = {target: group for group in groups for target in group["targets"]}
        patterns = sorted(target for target in self._group_of_target if target.startswith("re:"))
        if len(patterns) > _MAX_PATTERNS:
            raise ValueError(f"its config has {len(patterns)} regular expressions, and the limit is {_MAX_PATTERNS}")
        self._patterns = {target: TimeLimitedPattern(target.removeprefix("re:"), target) for target in patterns}
        by_class = [
            group for target, group in self._group_of_target.items() if re.fullmatch("[A-Z][A-Za-z0-9]*", target)
        ]
        # When no target matches, as after keys were renamed, use the groups that target a class, or the only group.
        self._fallback_groups = by_class or (groups if len(groups) == 1 else [])

    def of(self, layer: str) -> list[dict[str, Any]]:
        """Return the groups that may describe the layer: the one that names it, or else the fallback groups."""
        # Suffixes are tried too, because the keys may have gained a prefix.
        names = (name for name in (layer, *sorted(endings(layer))) if name in self._group_of_target)
        patterns = (target for target, pattern in self._patterns.items() if any(map(pattern.match, tails(layer))))
        target = next(names, None) or next(patterns, None)
        return [self._group_of_target[target]] if target else self._fallback_groups


def gather(keys: list[str], entries: Mapping[str, str]) -> dict[str, str]:
    """Merge the header entries with each layer's scheme into one `quantization_config` entry."""
    targets: dict[str, list[str]] = {}
    others = {}
    for key, text in entries.items():
        if key.endswith("." + SCHEME):
            targets.setdefault(text, []).append(key.removesuffix("." + SCHEME))
        else:
            others[key] = text
    if not targets:
        return others
    groups = {f"group_{i}": json.loads(text) | {"targets": names} for i, (text, names) in enumerate(targets.items())}
    formats = {group["format"] for group in groups.values()}
    config: dict[str, Any] = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": [],
    }
    return others | {HEADER: json.dumps(config)}
