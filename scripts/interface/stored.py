"""Stores a workflow and an API prompt for each new node. The tests check that they keep loading in later versions."""

import json
from typing import Any

from devtools import REPOSITORY, say

from .browser import Interface
from .graphs import node

STORED = REPOSITORY / "tests" / "data" / "workflows"
_METHOD = "bitsandbytes_nf4"


def node_ids(interface: Interface) -> list[str]:
    types = interface.page.evaluate("Object.keys(LiteGraph.registered_node_types)")
    return sorted(name for name in types if name.startswith("QuantCore") and not name.startswith("QuantCoreDemo"))


def _unusual(widget: dict[str, Any], place: int) -> Any:
    """A value that is not the default, and unlike its neighbours' values, so that a shifted widget is noticed."""
    name, value, choices = widget["name"], widget["value"], widget["choices"]
    if name == "control_after_generate":
        return "fixed"
    if name.startswith(("model_name", "clip_name", "calibration_name")):
        return f"{name}.safetensors"
    if choices:
        return choices[-1] if choices[-1] != value else choices[0]
    if isinstance(value, bool):
        return not value
    return f"some {name}" if isinstance(value, str) else min(value + place + 1, widget["most"] or 1000)


def store_new_nodes(interface: Interface) -> None:
    """A file that exists is never written again: it stands for the workflows that users have saved."""
    STORED.mkdir(exist_ok=True)
    for name in node_ids(interface):
        path = STORED / f"{name}.json"
        if path.exists():
            continue
        number = interface.call("build", [{"node": node(name)}])["node"]
        if any(widget["name"] == "method" for widget in interface.call("widgets", number)):
            interface.call("setValues", number, {"method": _METHOD})
        widgets = [widget for widget in interface.call("widgets", number) if widget["name"] != "method"]
        interface.call("setValues", number, {w["name"]: _unusual(w, place) for place, w in enumerate(widgets)})
        path.write_text(json.dumps(interface.call("exported"), indent=1) + "\n", encoding="utf-8")
        say(f"Wrote {path}")
