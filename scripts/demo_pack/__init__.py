"""The parts of the demo that need torch: its model's training, and a few nodes that only the demo's server loads."""

from typing import Any


async def comfy_entrypoint() -> Any:
    # Imported late, so that the training and the picture sheet do not load ComfyUI's node API.
    from .demo_nodes import DemoExtension

    return DemoExtension()
