"""The workflow that ComfyUI is running."""

from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context
from server import PromptServer

from quant_core.store.digests import key_for


def running_prompt() -> dict[str, Any]:
    """Its nodes by their ids. There are none where ComfyUI is used as a library."""
    server = getattr(PromptServer, "instance", None)
    running = list(server.prompt_queue.currently_running.values()) if server else []
    return running[0][2] if running else {}


def _node_key(prompt: dict[str, Any], node_id: str) -> str:
    """Tells a node by its id and by the files of its loader, so that no setting on the way changes it."""
    inputs = prompt[node_id]["inputs"]
    for _ in prompt:  # Nodes that lead to no output are not validated, and may have loose links or a cycle.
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
