"""The `quantization_config` of compressed-tensors: find a layer's scheme in it, and write one."""

import json
import re
from collections.abc import Mapping
from typing import Any

HEADER = "quantization_config"
"""The key in config.json. A single file carries the same JSON in its header under this name."""
SCHEME = "weight_scheme"


def _names(target: str, layer: str) -> bool:
    if target.startswith("re:"):
        return re.match(target.removeprefix("re:"), layer) is not None
    return layer == target or layer.endswith("." + target)  # The keys may have gained a prefix.


def schemes_for(config: Mapping[str, Any], layer: str) -> list[dict[str, Any]]:
    """The config groups that may describe the layer: those that name it, or else those that target a class."""
    if config.get("quant_method") != "compressed-tensors":
        return []
    if config.get("transform_config"):
        raise ValueError("its config asks for transforms, which this release does not apply")
    groups = [group for group in config["config_groups"].values() if group.get("weights")]
    exact = [group for group in groups if layer in group["targets"]]
    named = [group for group in groups if any(_names(target, layer) for target in group["targets"])]
    by_class = [g for g in groups if any(re.fullmatch("[A-Z][A-Za-z0-9]*", target) for target in g["targets"])]
    # If no target fits, the keys were renamed; what every group agrees on still holds.
    return exact[:1] or named[:1] or by_class or (groups if len(groups) == 1 else [])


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
