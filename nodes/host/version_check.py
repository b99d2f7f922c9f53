"""Refuses a ComfyUI that is too old, before any other part of ComfyUI is imported."""

import re

OLDEST = (0, 30, 0)


def require_supported_host() -> None:
    try:
        from comfyui_version import __version__ as version
    except ImportError:
        version = "of an unknown version"
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < OLDEST:
        raise RuntimeError(
            f"Quant Core needs ComfyUI {'.'.join(map(str, OLDEST))} or later, and this is ComfyUI {version}. "
            "Update ComfyUI, then start it again."
        )
