"""What a method needs of a device in order to be fast. Each function says what is missing, or gives None."""

import comfy_kitchen as ck
import torch

from ..support import devices
from .integer import missing_vnni

_REFERENCE = "eager"


def kitchen_backend(function: str, device: torch.device) -> str:
    """The backend of comfy-kitchen that would run the function."""
    if device.type == "cpu":
        return _REFERENCE
    try:
        return ck.registry.get_capable_backend(function, {"x": None})  # With an argument, it checks the card too.
    except ck.NoCapableBackendError:
        return _REFERENCE


def compiled_kitchen(function: str, device: torch.device) -> str | None:
    """On a GPU, comfy-kitchen's reference code is slower than float, and takes several times the memory."""
    if kitchen_backend(function, device) != _REFERENCE:
        return None
    if torch.version.hip is not None:
        return "comfy-kitchen's HIP or Triton backend: update ComfyUI, or start it with --enable-triton-backend"
    if devices.nvidia_capability(device) < (7, 5):
        return "a card of the RTX 20 series or later"
    if int(str(torch.version.cuda or 0).partition(".")[0]) < 13:
        return (
            f"a torch for CUDA 13 (cu130) or later. With this one, for CUDA {torch.version.cuda}, "
            "ComfyUI turns comfy-kitchen's CUDA backend off"
        )
    return "comfy-kitchen's CUDA backend, which is not available: update the driver, and reinstall comfy-kitchen"


def integer_product(device: torch.device) -> str | None:
    """The hardware alone, for a library with kernels of its own."""
    if device.type == "cpu":
        native = missing_vnni() is None
    else:
        native = device.type == "cuda" and (
            torch.version.hip is not None or devices.nvidia_capability(device) >= (7, 5)
        )
    return None if native else "a card of the RTX 20 series or later, or a CPU with integer matrix instructions (VNNI)"


def kitchen_integer_product(device: torch.device) -> str | None:
    return integer_product(device) or (None if device.type == "cpu" else compiled_kitchen("int8_linear", device))


def integer_cpu(device: torch.device) -> str | None:
    return None if device.type == "cpu" and missing_vnni() is None else "to run on a CPU with VNNI"


def fp8_product(device: torch.device) -> str | None:
    return devices.missing_capability(device, (8, 9)) and "a card of the RTX 40 series or later"


def microscaled_product(device: torch.device) -> str | None:
    return devices.missing_capability(device, (10, 0)) and "a card of the RTX 50 series or later"


def kitchen_microscaled_product(device: torch.device) -> str | None:
    return microscaled_product(device) or compiled_kitchen("quantize_nvfp4", device)


def nowhere(device: torch.device) -> str | None:
    return "a kernel of its own"
