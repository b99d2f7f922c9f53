"""Reads the workflow that ComfyUI is running: its nodes, their titles, and a key for each."""

from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context
from server import PromptServer

from quant_core.errors import cut
from quant_core.store.digests import key_for


def running_prompt() -> dict[str, Any]:
    """The running workflow's nodes by their ids. It is empty where ComfyUI is used as a library."""
    server = getattr(PromptServer, "instance", None)
    running = list(server.prompt_queue.currently_running.values()) if server else []
    return running[0][2] if running else {}


def node_title(node_id: str) -> str:
    """How a message refers to a node. Empty if the running workflow has no such node."""
    if (node := running_prompt().get(node_id)) is None:
        return ""
    meta = node.get("_meta")
    title = meta.get("title") if isinstance(meta, dict) else None
    # A hand-written API prompt has no titles, but its author knows the ids.
    return f'the node "{cut(str(title), 80)}"' if title else f"node {node_id}"


def _node_key(prompt: dict[str, Any], node_id: str) -> str:
    """A key made of the node's id and the file names in the loader that feeds it. No other setting changes it."""
    inputs = prompt[node_id]["inputs"]
    for _ in prompt:  # Bounded, because ComfyUI does not check unused nodes for cycles or loose links.
        link = next((inputs[name] for name in ("model", "model1", "clip") if is_link(inputs.get(name))), None)
        if link is None or link[0] not in prompt:
            break
        inputs = prompt[link[0]]["inputs"]
    return key_for([node_id, {name: value for name, value in inputs.items() if "name" in name}])


def running_nodes() -> tuple[str, set[str]]:
    """A key for the running node, and one for each of the pack's other nodes in the workflow.

    An entry of the store notes the node that used it, so that it is not evicted just before that node needs it again.
    """
    prompt, context = running_prompt(), get_executing_context()
    keys = {
        name: _node_key(prompt, name) for name, node in prompt.items() if node["class_type"].startswith("QuantCore")
    }
    return keys.pop(context.node_id, "") if context else "", set(keys.values())
