"""Import bitsandbytes and torchao on first use, so that a broken one disables only its own methods."""

import importlib
import importlib.metadata
import importlib.util
import sys
from types import ModuleType

import torch

from ..errors import UnavailableError, first_line


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def install_advice(package: str) -> str:
    """Give the command that installs the package for this Python, as ComfyUI's portable build has no `pip` on PATH."""
    advice = f'Install it with: "{sys.executable}" -m pip install --upgrade {package}'
    if package == "torchao" and torch.__version__ < "2.11":
        return f"Update torch to 2.11 or later first, or torchao may stop transformers from importing. {advice}"
    return advice


def require(module: str) -> ModuleType:
    package = module.partition(".")[0]
    try:
        importlib.import_module(package)
        return importlib.import_module(module)
    except Exception as error:  # A wheel built for another torch raises almost anything.
        cause = f"{package} is missing or broken ({first_line(error)})."
        raise UnavailableError(f"{cause} {install_advice(package)}") from error


def versions() -> str:
    """List the versions of the libraries that a quantized result depends on."""
    found = []
    for name in ("torch", "comfy-kitchen", "bitsandbytes", "torchao"):
        try:
            found.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            found.append(f"{name} not installed")
    return ", ".join(found)
