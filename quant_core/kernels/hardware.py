"""What a method needs of a device in order to be fast. Each function says what is missing, or gives None."""

import torch

from ..support import devices
from .integer import missing_vnni


def integer_product(device: torch.device) -> str | None:
    if device.type == "cpu":
        native = missing_vnni() is None
    else:
        native = device.type == "cuda" and (
            torch.version.hip is not None or devices.nvidia_capability(device) >= (7, 5)
        )
    return None if native else "a card of the RTX 20 series or later, or a CPU with integer matrix instructions (VNNI)"


def integer_cpu(device: torch.device) -> str | None:
    return None if device.type == "cpu" and missing_vnni() is None else "to run on a CPU with VNNI"


def fp8_product(device: torch.device) -> str | None:
    return devices.missing_capability(device, (8, 9)) and "a card of the RTX 40 series or later"


def microscaled_product(device: torch.device) -> str | None:
    return devices.missing_capability(device, (10, 0)) and "a card of the RTX 50 series or later"


def nowhere(device: torch.device) -> str | None:
    return "a kernel of its own"
