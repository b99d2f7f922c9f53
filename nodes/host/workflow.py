"""The workflow that ComfyUI is running."""

import functools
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


def running_nodes() -> tuple[str, set[str]]:
    """A digest of the running node with all that leads to it, and the same for each of the pack's other nodes.

    An entry of the store notes the node that used it, so that it is not evicted just before that node needs it again.
    """
    prompt, context = running_prompt(), get_executing_context()

    @functools.cache
    def digest(node_id: str) -> str:
        node = prompt.get(node_id, {})
        inputs = {name: [digest(v[0]), v[1]] if is_link(v) else v for name, v in node.get("inputs", {}).items()}
        return key_for([node.get("class_type"), inputs])

    own = digest(context.node_id) if context and context.node_id in prompt else ""
    return own, {digest(name) for name, node in prompt.items() if node["class_type"].startswith("QuantCore")} - {own}
