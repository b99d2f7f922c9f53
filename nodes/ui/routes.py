"""The HTTP route from which `web/methods.js` gets each method's size and speed.

The answer is computed on request, so that it does not slow ComfyUI's start.
"""

import asyncio
import dataclasses
from typing import Any

import comfy.model_management
from aiohttp import web
from server import PromptServer

from quant_core.planning.guidance import guidance

from .inputs import offered_methods


def _guidance() -> dict[str, Any]:
    device = comfy.model_management.get_torch_device()
    return {name: dataclasses.asdict(guidance(name, device)) for name in offered_methods()}


async def _methods(request: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(_guidance))


def add_routes() -> None:
    # There is no server where ComfyUI is used as a library.
    if server := getattr(PromptServer, "instance", None):
        server.routes.get("/quant_core/methods")(_methods)
