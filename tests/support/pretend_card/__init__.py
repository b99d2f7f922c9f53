"""A pretend NVIDIA card over host memory, on which ComfyUI's real offloading and DynamicVRAM code runs.

It refuses mixed devices, and counts bytes and copies. It cannot show compiled kernels, races between streams, or speed,
and it uses private calls of the pinned torch. Installing it changes the whole process.
"""

from .aimdo import Residency, install_aimdo
from .runtime import imitate_compiled_kitchen, install_card
from .tensors import LEDGER

__all__ = ["LEDGER", "Residency", "imitate_compiled_kitchen", "install_aimdo", "install_card"]
