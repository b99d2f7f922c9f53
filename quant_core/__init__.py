"""Quant Core's library quantizes the Linear layers of any `nn.Module`, saves them and loads them again.

It never imports ComfyUI. Its modules are imported when one of its names is first used, so that `quant-core --help` does
not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .version import VERSION as __version__  # noqa: F401

if TYPE_CHECKING:
    from .api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name in ("cli", "families"):
        return importlib.import_module(f".{name}", __name__)
    if name == "__all__" or not name.startswith("_"):
        api = importlib.import_module(".api", __name__)
        globals().update({public: getattr(api, public) for public in (*api.__all__, "__all__")})
    if name not in globals():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*__getattr__("__all__"), *globals()})
