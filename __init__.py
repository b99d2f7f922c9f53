"""The entry point that ComfyUI imports. It checks ComfyUI's version, loads the library and registers the nodes."""

import importlib
import importlib.util
import logging
import sys
from pathlib import Path
from typing import Any

WEB_DIRECTORY = "./web"


def _load_library() -> None:
    """Load the bundled library under its own name, so that other packs register methods in the same table."""
    if "quant_core" in sys.modules:
        return
    spec = importlib.util.spec_from_file_location("quant_core", Path(__file__).parent / "quant_core" / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["quant_core"] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules["quant_core"]
        raise


def comfy_entrypoint() -> Any:
    try:
        importlib.import_module(".nodes.host.version_check", __name__).require_supported_host()
        _load_library()
        return importlib.import_module(".nodes.extension", __name__).QuantCoreExtension()
    except Exception:
        logging.exception("Quant Core could not be loaded.")  # ComfyUI logs the error without its traceback.
        raise
