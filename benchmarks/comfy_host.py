"""Start ComfyUI in this process, with the pack loaded as ComfyUI loads it."""

import asyncio
import functools
import importlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
_TEMP = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


def new_temp_folder() -> None:
    """Give ComfyUI an empty temporary folder, so that the nodes find no cached results."""
    importlib.import_module("folder_paths").set_temp_directory(tempfile.mkdtemp(dir=_TEMP.name))


@functools.cache
def start(device: torch.device) -> Any:
    """Start ComfyUI and return its table of nodes. ComfyUI's modules can be imported from then on."""
    sys.path.insert(0, os.environ["COMFYUI_ROOT"])
    importlib.import_module("comfy.cli_args").args.cpu = device.type == "cpu"
    host = importlib.import_module("nodes")
    asyncio.run(host.load_custom_node(str(ROOT)))
    new_temp_folder()
    return host.NODE_CLASS_MAPPINGS
