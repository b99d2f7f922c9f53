"""Device capabilities, out-of-memory errors, and the fallback to the CPU when a device fails."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from ..errors import QuantError, first_line

T = TypeVar("T")
Device = torch.device | str | None
CPU = torch.device("cpu")
_NO_VRAM = ("out of memory", "alloc_failed", "allocation_failed")
_NO_RAM = (
    "not enough memory",
    "can't allocate memory",
    "cannot allocate memory",
    "bad_alloc",
    "bad allocation",
    "paging file is too small",
    "error 1455",
)


class OutOfRam(QuantError, MemoryError, RuntimeError):
    """RAM ran out. It derives from each class that the original error may have had, so the same handlers catch it."""


@functools.cache
def nvidia_capability(device: torch.device) -> tuple[int, int]:
    """Return the compute capability, or (0, 0) for anything but an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip is not None or not torch.cuda.is_available():
        return (0, 0)
    return torch.cuda.get_device_capability(device)


def missing_capability(device: torch.device, needed: tuple[int, int]) -> str | None:
    if nvidia_capability(device) >= needed:
        return None
    return f"an NVIDIA GPU of compute capability {needed[0]}.{needed[1]} or later"


def usable(device: Device) -> torch.device | None:
    """Parse a device that the user named, and refuse one that this machine lacks."""
    if device is None:
        return None
    try:
        return torch.empty(0, device=device).device
    except Exception as error:
        raise QuantError(f"The device '{device}' cannot be used ({first_line(error)}). Use 'cpu'.") from error


def _is_out_of_ram(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(words in str(error).lower() for words in _NO_RAM)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether VRAM or RAM ran out. The libraries below torch raise a plain RuntimeError for that."""
    on_device = isinstance(error, torch.OutOfMemoryError) or any(words in str(error).lower() for words in _NO_VRAM)
    return on_device or _is_out_of_ram(error)


@contextmanager
def advising_on_memory() -> Iterator[None]:
    """Add advice to out-of-memory errors. Lack of VRAM becomes `torch.OutOfMemoryError`, so ComfyUI unloads models."""
    try:
        yield
    except (RuntimeError, MemoryError, OSError) as error:
        if isinstance(error, torch.OutOfMemoryError | OutOfRam) or not is_out_of_memory(error):
            raise
        if _is_out_of_ram(error):
            raise OutOfRam(
                f"There is not enough RAM ({first_line(error)}). Close other programs, enlarge the page file or swap, "
                "or use the Load and Quantize node, which never loads the whole original model."
            ) from error
        raise torch.OutOfMemoryError(
            f"The GPU is out of memory ({first_line(error)}). Close other programs that use VRAM, lower the "
            "resolution or batch size, or start ComfyUI with --reserve-vram 2."
        ) from error


@advising_on_memory()
def on_device_or_cpu(work: Callable[[torch.device], T], device: torch.device) -> tuple[T, str]:
    """Run `work` on the device, or on the CPU if that fails. Returns its result, and a note if it fell back."""
    try:
        return work(device), ""
    except (RuntimeError, TypeError) as error:  # Apple's GPU raises TypeError for fp8.
        if is_out_of_memory(error):
            cause = "ran out of memory"
        elif device.type != "cpu":
            cause = f"failed with {first_line(error)}"
        else:
            raise
    # Retry outside the handler, because the traceback keeps alive the tensors that filled the VRAM.
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return work(CPU), f"done on the CPU: {device} {cause}"
