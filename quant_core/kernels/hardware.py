"""Checks of whether a device can run a method fast.

Each check returns None if it can. Otherwise it returns what is missing, worded to follow "it needs".
"""

import functools

import comfy_kitchen as ck
import torch

from ..layouts.narrow_int8 import CODEBOOK_BITS
from ..support import devices
from .integer import missing_vnni
from .onednn import missing_onednn

_REFERENCE = "eager"


def kitchen_backend(function: str, device: torch.device) -> str:
    """Return the backend of comfy-kitchen that would run the function."""
    if device.type == "cpu":
        return _REFERENCE
    try:
        return ck.registry.get_capable_backend(function, {"x": None})  # Given an argument, it also checks the GPU.
    except ck.NoCapableBackendError:
        return _REFERENCE


def compiled_kitchen(function: str, device: torch.device) -> str | None:
    """Check for a compiled kernel. On a GPU, the reference code is slower than float and takes more VRAM."""
    if kitchen_backend(function, device) != _REFERENCE:
        return None
    if device.type != "cuda":  # ROCm's devices have this type too.
        return "an NVIDIA card of the RTX 20 series or later, or a Radeon RX 7000 or later"
    if kitchen_backend("int8_linear", device) != _REFERENCE:  # A compiled backend is there, but lacks this function.
        return f"a version of comfy-kitchen that has a compiled {function} kernel for this GPU"
    if torch.version.hip is not None:
        return (
            "a Radeon RX 7000 or later with comfy-kitchen's HIP backend, which comes with an update of ComfyUI, "
            "or ComfyUI started with --enable-triton-backend"
        )
    if devices.nvidia_capability(device) < (7, 5):
        return "a card of the RTX 20 series or later"
    if int(str(torch.version.cuda or 0).partition(".")[0]) < 13:
        return (
            f"PyTorch built for CUDA 13 (cu130) or later. This one is built for CUDA {torch.version.cuda}, "
            "so ComfyUI turns comfy-kitchen's CUDA backend off"
        )
    return "comfy-kitchen's CUDA backend, which is not available: update the GPU driver and reinstall comfy-kitchen"


def integer_product(device: torch.device) -> str | None:
    """Check only the hardware, for a library that brings its own int8 kernels."""
    if device.type == "cpu":
        native = missing_vnni() is None
    else:
        native = device.type == "cuda" and (
            torch.version.hip is not None or devices.nvidia_capability(device) >= (7, 5)
        )
    return None if native else "a card of the RTX 20 series or later, or a CPU with integer matrix instructions (VNNI)"


def kitchen_integer_product(device: torch.device, function: str = "int8_linear") -> str | None:
    """Check for comfy-kitchen's `function` on a GPU, and for this pack's own integer kernel on a CPU."""
    if device.type != "cpu":
        return compiled_kitchen(function, device)
    if missing_vnni() and missing_onednn():
        return "a GPU, or a CPU with AVX2 or integer matrix instructions"
    return None


def kitchen_int4_product(device: torch.device) -> str | None:
    return kitchen_integer_product(device, "convrot_w4a4_linear")


@functools.cache
def kitchen_has(bits: int) -> bool:
    """Return whether the installed comfy-kitchen knows this bit width. It refuses a weight of an unknown width."""
    codes = torch.zeros(1, 8 * bits, dtype=torch.int8, device=devices.CPU)
    scales = torch.ones(1, 4, device=devices.CPU)
    codebook = torch.ones(1 << bits, device=devices.CPU) if bits in CODEBOOK_BITS else None
    try:
        ck.tensor.dequantize_w4a8_int8_weight(codes, scales, scales[:, 0], codebook, convrot_groupsize=64)
    except (AttributeError, ValueError):
        return False
    return True


def kitchen_narrow_product(bits: int, device: torch.device) -> str | None:
    """Check for a W3A8 to W6A8 kernel. Without one, a GPU expands the whole weight in plain torch at every call."""
    if (missing := kitchen_integer_product(device)) or device.type == "cpu":
        return missing
    if (0, 0) < devices.nvidia_capability(device) < (8, 0) and compiled_kitchen("w4a8_int8_linear", device):
        return "a card of the RTX 30 series or later"
    if not kitchen_has(bits):
        return f"a newer comfy-kitchen that has a kernel for {bits} bits"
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
    """The check for a method that is fast on every device."""
    return None


def nowhere(device: torch.device) -> str | None:
    """The check for a method that always multiplies in float."""
    return "a dedicated kernel, which this format does not have"
