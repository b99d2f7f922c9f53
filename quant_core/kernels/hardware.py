"""What a method needs of a device in order to be fast. Each function says what is missing, or gives None."""

import functools

import comfy_kitchen as ck
import torch

from ..layouts.narrow_int8 import CODEBOOK_BITS
from ..support import devices
from .integer import missing_vnni
from .onednn import missing_onednn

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
    if device.type != "cuda":  # ROCm's devices have this type too.
        return "an NVIDIA card of the RTX 20 series or later, or a Radeon RX 7000 or later"
    if kitchen_backend("int8_linear", device) != _REFERENCE:  # A compiled backend is there, but lacks this function.
        return f"a comfy-kitchen that has compiled its {function} for this card"
    if torch.version.hip is not None:
        return (
            "a Radeon RX 7000 or later with comfy-kitchen's HIP backend, which comes with an update of ComfyUI, "
            "or ComfyUI started with --enable-triton-backend"
        )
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


def kitchen_integer_product(device: torch.device, function: str = "int8_linear") -> str | None:
    """On a CPU, this pack's own integer product takes the place of comfy-kitchen's `function`."""
    if device.type != "cpu":
        return compiled_kitchen(function, device)
    if missing_vnni() and missing_onednn():
        return "a GPU, or a CPU with AVX2 or integer matrix instructions"
    return None


def kitchen_int4_product(device: torch.device) -> str | None:
    return kitchen_integer_product(device, "convrot_w4a4_linear")


@functools.cache
def kitchen_has(bits: int) -> bool:
    """The widths came in several releases. Each refuses a weight of a width that it does not know."""
    codes = torch.zeros(1, 8 * bits, dtype=torch.int8, device=devices.CPU)
    scales = torch.ones(1, 4, device=devices.CPU)
    codebook = torch.ones(1 << bits, device=devices.CPU) if bits in CODEBOOK_BITS else None
    try:
        ck.tensor.dequantize_w4a8_int8_weight(codes, scales, scales[:, 0], codebook, convrot_groupsize=64)
    except (AttributeError, ValueError):
        return False
    return True


def kitchen_narrow_product(bits: int, device: torch.device) -> str | None:
    """For 3 to 6 bits. Without a kernel for the width, a GPU expands the whole weight in plain torch at every call."""
    if (missing := kitchen_integer_product(device)) or device.type == "cpu":
        return missing
    if (0, 0) < devices.nvidia_capability(device) < (8, 0) and compiled_kitchen("w4a8_int8_linear", device):
        return "a card of the RTX 30 series or later"
    if not kitchen_has(bits):
        return f"a newer comfy-kitchen, with a kernel for {bits} bits"
    return compiled_kitchen("w4a8_int8_linear", device)


def integer_cpu(device: torch.device) -> str | None:
    return None if device.type == "cpu" and missing_vnni() is None else "to run on a CPU with VNNI"


def fp8_product(device: torch.device) -> str | None:
    return devices.missing_capability(device, (8, 9)) and "a card of the RTX 40 series or later"


def microscaled_product(device: torch.device) -> str | None:
    return devices.missing_capability(device, (10, 0)) and "a card of the RTX 50 series or later"


def kitchen_nvfp4_product(device: torch.device) -> str | None:
    return microscaled_product(device) or compiled_kitchen("quantize_nvfp4", device)


def kitchen_mxfp8_product(device: torch.device) -> str | None:
    return microscaled_product(device) or compiled_kitchen("quantize_mxfp8", device)


def everywhere(device: torch.device) -> str | None:
    return None


def nowhere(device: torch.device) -> str | None:
    return "a kernel of its own"
