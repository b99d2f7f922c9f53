"""Import bitsandbytes and torchao on first use, so that a broken one disables only its own methods."""

import importlib
import importlib.metadata
import sys
from types import ModuleType

from ..errors import UnavailableError, first_line


def require(module: str) -> ModuleType:
    package = module.partition(".")[0]
    try:
        importlib.import_module(package)
        return importlib.import_module(module)
    except Exception as error:  # A wheel built for another torch raises almost anything.
        raise UnavailableError(
            f"{package} is missing or broken ({first_line(error)}). "
            f'Install it with: "{sys.executable}" -m pip install --upgrade {package}'
        ) from error


def versions() -> str:
    """Of the libraries that a result depends on."""
    found = []
    for name in ("torch", "comfy-kitchen", "bitsandbytes", "torchao"):
        try:
            found.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            found.append(f"{name} not installed")
    return ", ".join(found)
