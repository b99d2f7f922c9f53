"""The pack's version. It is written only in pyproject.toml, since the Registry reads it there."""

import importlib.metadata
import re
from pathlib import Path


def _version() -> str:
    """As a node pack the library is not installed, and another copy of it may be."""
    project = Path(__file__).resolve().parent.parent / "pyproject.toml"
    text = project.read_text("utf-8", "replace") if project.is_file() else ""
    if found := re.search(r'^name = "quant-core"\s+version = "(.+?)"', text, re.MULTILINE):
        return found[1]
    try:
        return importlib.metadata.version("quant-core")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


VERSION = _version()
