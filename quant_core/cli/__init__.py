"""The command `quant-core`."""

from .commands import main

__all__ = ["main"]
