"""The `quantization_config` of compressed-tensors: find a layer's scheme in it, and write one."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..comfy_format.prefixes import tails

HEADER = "quantization_config"
"""The key in config.json. A single file carries the same JSON in its header under this name."""
SCHEME = "weight_scheme"


def _names(target: str, layer: str) -> bool:
    """The keys may have gained a prefix."""
    if not target.startswith("re:"):
        return layer == target or layer.endswith("." + target)
    return any(re.match(target.removeprefix("re:"), name) for name in tails(layer))


def _with_whole_numbers(group: Mapping[str, Any]) -> dict[str, Any]:
    """Tools that rewrite JSON may turn 4 into 4.0 or "4", which the library accepts."""
    weights = dict(group["weights"])
    for name in ("num_bits", "group_size"):
        if weights.get(name) is not None:
            if not (match := re.fullmatch(r"(-?\d+)(\.0*)?", str(weights[name]))):
                raise ValueError(f"its config gives {name} as {weights[name]!r}, which is not a whole number")
            weights[name] = int(match[1])
    return {**group, "weights": weights}


def schemes_for(config: Mapping[str, Any], layer: str) -> list[dict[str, Any]]:
    """The config groups that may describe the layer: the one that names it, or else those that target a class."""
    if config.get("quant_method") == "fp8" and config.get("weight_block_size"):  # As transformers writes block fp8.
        return [{"weights": {"type": "float", "strategy": "block", "block_structure": config["weight_block_size"]}}]
    if config.get("quant_method") != "compressed-tensors":
        return []
    if config.get("transform_config"):
        raise ValueError("its config asks for transforms, which this release does not apply")
    groups = [_with_whole_numbers(group) for group in config["config_groups"].values() if group.get("weights")]
    # As in the library: the last group with a target owns it, and names come before patterns, in alphabetical order.
    owners = {target: group for group in groups for target in group["targets"]}
    if named := [target for target in owners if _names(target, layer)]:
        return [owners[min(named, key=lambda target: (target != layer, target.startswith("re:"), target))]]
    by_class = [group for target, group in owners.items() if re.fullmatch("[A-Z][A-Za-z0-9]*", target)]
    # If no target fits, the keys were renamed; what every group agrees on still holds.
    return by_class or (groups if len(groups) == 1 else [])


def gather(keys: list[str], entries: Mapping[str, str]) -> dict[str, str]:
    """Replace the scheme that each layer put among the header entries by one config."""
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
