"""Choose a kernel, and fall back to the next when it fails or is wrong."""

import bisect
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import first_line
from ..packed import Packed
from ..support.devices import is_out_of_memory
from .check import CannotTell, disagreement
from .decoded import decoded_product, in_slabs

logger = logging.getLogger("quant_core")
NATIVE, STAND_IN, DECODING = 10, 20, 30
"""Priorities: a library's own product, the same sums in plain torch, and a faster way to decode."""


@dataclass(frozen=True)
class Kernel:
    name: str
    run: Callable[[Tensor, Packed, Tensor | None], Tensor]
    """Takes a 2-D input with at least one row, the weight, and a bias in the input's dtype."""
    applies: Callable[[Packed, torch.device], bool] = lambda weight, device: True
    """False where the kernel is not meant for this weight or device, which needs no report."""
    missing_support: Callable[[torch.device], str | None] = lambda device: None
    """What the device would need, if it cannot run the kernel."""
    rounds_input: bool = False
    decodes_whole: bool = False
    """It makes the whole float weight, and so gives way where decoding in slabs is faster."""
    priority: int = 100
    """A layout's kernels are tried from the lowest number up."""


DECODE = Kernel("decode, then multiply", decoded_product)

KERNELS: dict[str, list[Kernel]] = {}
SET_ASIDE: dict[tuple[object, ...], str] = {}
"""Kernels that have failed or been wrong, and how. Each is set aside only for that device, dtype and kind of weight."""
PASSED: set[tuple[object, ...]] = set()


def register_kernel(layout: str, kernel: Kernel) -> None:
    bisect.insort(KERNELS.setdefault(layout, []), kernel, key=lambda kernel: kernel.priority)


def _key(kernel: Kernel, weight: Packed, device: torch.device, dtype: torch.dtype) -> tuple[object, ...]:
    return (kernel.name, weight.layout, weight.shape, repr(weight.settings), *weight.parts, device, dtype)


def _verdict(kernel: Kernel, weight: Packed, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernel is set aside, if it is. On its first use it is checked against the plain decoder."""
    key = _key(kernel, weight, device, dtype)
    if kernel is not DECODE and key not in PASSED and key not in SET_ASIDE and _can_check(weight, device):
        try:
            with torch.no_grad():
                fault = disagreement(kernel.run, weight, device, dtype)
        except CannotTell:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                return None
            fault = f"failed with {first_line(error)}"
        if fault:
            SET_ASIDE[key] = fault
        else:
            PASSED.add(key)
    return SET_ASIDE.get(key)


def _can_check(weight: Packed, device: torch.device) -> bool:
    if device.type == "cuda" and (not torch.cuda.is_available() or torch.cuda.is_current_stream_capturing()):
        return False  # The check reads its result, which the capture of a CUDA graph does not allow.
    return device.type != "meta" and not weight.codes.is_meta


def _candidates(
    weight: Packed, device: torch.device, dtype: torch.dtype, weight_only: bool
) -> Iterator[tuple[Kernel, str | None]]:
    """Each kernel that is meant for the weight, with the reason why it cannot run, if any."""
    weight_only = weight_only or bool(weight.settings.get("full_precision"))
    for kernel in (*KERNELS.get(weight.layout, ()), DECODE):
        if (weight_only and kernel.rounds_input) or (kernel.decodes_whole and in_slabs(weight, device)):
            continue
        if kernel.applies(weight, device):
            missing = kernel.missing_support(device)
            try:
                reason = f"needs {missing}" if missing else _verdict(kernel, weight, device, dtype)
            except CannotTell:  # It is not used until a layer of this kind has checked it.
                continue
            yield kernel, reason


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("Quant Core: %s", message)


def multiply(x: Tensor, weight: Packed, bias: Tensor | None, weight_only: bool = False) -> Tensor:
    """`x @ W.T + bias` in the dtype of `x`. With `weight_only`, no kernel may round `x`."""
    rows, columns = weight.shape
    if x.shape[-1] != columns:
        raise RuntimeError(f"The input has {x.shape[-1]} features, but the quantized layer takes {columns}.")
    if x.numel() == 0:
        return x.new_empty((*x.shape[:-1], rows))
    if x.dtype == torch.float64:  # Some kernels would take it for float32.
        return multiply(x.float(), weight, bias, weight_only).double()
    flat = x.reshape(-1, columns).contiguous()
    bias = None if bias is None else bias.to(x.dtype)
    passed: list[tuple[Kernel, str]] = []
    failed: dict[tuple[object, ...], str] = {}
    for kernel, reason in _candidates(weight, x.device, x.dtype, weight_only):
        if reason is None:
            try:
                output = kernel.run(flat, weight, bias)
                break
            except Exception as error:
                if kernel is DECODE or is_out_of_memory(error):
                    raise
                reason = failed[_key(kernel, weight, x.device, x.dtype)] = f"failed with {first_line(error)}"
        passed.append((kernel, reason))
    # Kernels are set aside only after one has succeeded. If all fail, the input is at fault.
    SET_ASIDE.update(failed)
    for other, reason in passed:
        warn_once(f"on {x.device}, '{other.name}' {reason}. Falling back to the slower '{kernel.name}'.")
    return output.to(x.dtype).reshape(*x.shape[:-1], rows)


def rounds_input(weight: Packed, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernel that would run rounds the activations."""
    return next(kernel for kernel, reason in _candidates(weight, device, dtype, False) if reason is None).rounds_input


def describe_kernel(weight: Packed, device: torch.device, dtype: torch.dtype, weight_only: bool = False) -> str:
    """The kernel that would run, and why any faster one would not."""
    passed = []
    for kernel, reason in _candidates(weight, device, dtype, weight_only):
        if reason is None:
            break
        passed.append(f"{kernel.name} {reason}")
    return f"{kernel.name} (fallback: {'; '.join(passed)})" if passed else kernel.name
