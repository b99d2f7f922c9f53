"""Choose the kernel for a matmul, and fall back to the next one when a kernel fails or gives wrong results."""

import bisect
import contextlib
import functools
import logging
import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import first_line
from ..layouts import split_pre_scale
from ..packed import Packed
from ..support.devices import advising_on_memory, is_out_of_memory
from . import measurements
from .check import InconclusiveCheck, disagreement
from .decoded import decoded_product, in_slabs, spare_bytes

logger = logging.getLogger("quant_core")
NATIVE, SUBSTITUTE, DECODING = 10, 20, 30
"""Kernel priorities: a library's own kernel, the same arithmetic in plain torch, and a faster dequantization."""
PLAIN_SWITCH = "QUANT_CORE_PLAIN"
"""With this environment variable set to 1, every layer is dequantized and multiplied in float."""
_TOKEN_BUCKETS = (1, 32, 512, 4096)
"""The upper ends of the ranges of token counts.

A kernel is checked and timed once per range. The last is open-ended.
"""
_MIN_SPEEDUP = 1.25
"""How much faster a later kernel must be to take the place of the first."""
_TEMPORARY_BYTES_PER_VALUE = 16


def _with_scaled_input(x: Tensor, weight: Packed) -> tuple[Tensor, Packed]:
    """Apply the weight's `PRE_SCALE`, if it has one, to the input. Return that input, and the weight without it."""
    weight, pre_scale = split_pre_scale(weight)
    if pre_scale is None:
        return x, weight
    if x.dtype == torch.float16 and "input_scale" not in weight.parts:  # A static scale fixes the input's range.
        # A factor above 1 could overflow float16, so the largest factor moves into the weight's own scale.
        largest = pre_scale.float().amax().clamp(min=1)
        pre_scale = pre_scale.float() / largest
        weight = replace(weight, parts={**weight.parts, "scale": weight.parts["scale"] * largest})
    return x * pre_scale.to(x.dtype), weight


@dataclass(frozen=True)
class Kernel:
    """One implementation of `x @ W.T + bias` for a layout, with the conditions under which it runs."""

    name: str
    run: Callable[[Tensor, Packed, Tensor | None], Tensor]
    """Takes a 2-D input with at least one row, the weight, and a bias in the input's dtype."""
    applies: Callable[[Packed, torch.device], bool] = lambda weight, device: True
    """Whether the kernel is meant for this weight and device. A kernel that is not is left out of reports."""
    missing_support: Callable[[torch.device], str | None] = lambda device: None
    """Names what the device lacks for this kernel, or gives None if the device can run it."""
    rounds_input: bool = False
    """Whether the kernel quantizes the activations."""
    emulates: bool = False
    """Whether it gives the results of the method's native kernel without its speed, as by expanding in torch."""
    decodes_whole: bool = False
    """Whether it dequantizes the whole weight at once. It is then skipped where dequantizing in slabs is faster."""
    priority: int = 100
    """A layout's kernels are tried from the lowest number up."""
    backend: Callable[[torch.device], str] = lambda device: ""
    """Names the library backend that runs on a device, for a kernel that has several."""
    in_pieces: bool = False
    """Whether a GPU gives it the tokens in chunks, because it makes float32 copies of its input and output."""
    must_win_timing: bool = False
    """Whether it may be slower than dequantizing, and so runs only after a timing has shown that it is faster."""

    @property
    def is_fallback(self) -> bool:
        """Whether the kernel saves only memory, because it multiplies in float or emulates the native kernel."""
        return self.emulates or not self.rounds_input

    def multiply(self, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
        x, weight = _with_scaled_input(x, weight)
        step = (
            len(x)
            if x.is_cpu or not self.in_pieces
            else max(256, spare_bytes(x, weight) // (_TEMPORARY_BYTES_PER_VALUE * sum(weight.shape)))
        )
        if len(x) <= step:
            return self.run(x, weight, bias)
        output, count = x.new_empty(len(x), weight.shape[0]), -(-len(x) // step)
        for piece, target in zip(x.tensor_split(count), output.tensor_split(count), strict=True):
            target.copy_(self.run(piece, weight, bias))
        return output


DECODE = Kernel("decode, then multiply", decoded_product)

KERNELS: dict[str, list[Kernel]] = {}
SET_ASIDE: dict[tuple[object, ...], str] = {}
"""The reason why each failed or wrong kernel is disabled. A key covers one device, dtype and kind of weight."""
PASSED: set[tuple[object, ...]] = set()
"""The correctness checks that have passed."""
GIVEN_UP: set[tuple[object, ...]] = set()
"""Timings that failed and checks that ran out of memory. Repeating them would slow every step."""


def register_kernel(layout: str, kernel: Kernel) -> None:
    bisect.insort(KERNELS.setdefault(layout, []), kernel, key=lambda kernel: kernel.priority)


def _token_bucket(tokens: int) -> int:
    return _TOKEN_BUCKETS[bisect.bisect_left(_TOKEN_BUCKETS, tokens)] if tokens else 0


def _can_check(weight: Packed, device: torch.device) -> bool:
    if device.type == "cuda" and (not torch.cuda.is_available() or torch.cuda.is_current_stream_capturing()):
        return False  # The check reads its result, which the capture of a CUDA graph does not allow.
    return device.type != "meta" and not weight.codes.is_meta


def is_plain_forced() -> bool:
    return os.environ.get(PLAIN_SWITCH, "").strip(" \"'").lower() not in ("", "0", "false", "off", "no")


class _Choice:
    """Chooses the kernel for one kind of weight on one device. `tokens` is 0 when there is no input yet."""

    def __init__(
        self, weight: Packed, device: torch.device, dtype: torch.dtype, weight_only: bool, tokens: int = 0
    ) -> None:
        self.weight, self.device, self.dtype = weight, device, dtype
        self.weight_only, self.tokens = weight_only, min(tokens, _TOKEN_BUCKETS[-1])
        self._kind = (weight.layout, weight.shape, repr(weight.settings), *weight.parts, device, dtype)
        # Kernels are never timed on a CPU, so that a file gives the same image there in every run.
        self._fastest = None if device.type == "cpu" else measurements.recall(device, self._timing_key)

    def key(self, kernel: Kernel) -> tuple[object, ...]:
        return (kernel.name, *self._kind)

    @property
    def _timing_key(self) -> str:
        settings = zlib.crc32(repr((self.weight.settings, *self.weight.parts, self.weight_only)).encode())
        tokens = _token_bucket(self.tokens) or _TOKEN_BUCKETS[-1]
        return f"{self.weight.layout} {self.weight.shape} {settings:x} {self.dtype}, {tokens} tokens"

    def _applicable(self) -> Iterator[Kernel]:
        weight, device = self.weight, self.device
        weight_only = self.weight_only or bool(weight.settings.get("full_precision"))
        for kernel in KERNELS.get(weight.layout, ()):
            if (weight_only and kernel.rounds_input) or (kernel.decodes_whole and in_slabs(weight, device)):
                continue
            if kernel.applies(weight, device):
                yield kernel
        yield DECODE

    def _fault(self, kernel: Kernel) -> str | None:
        """Return why the kernel is disabled, or None. It is checked on a small slab, then once per token bucket."""
        key = self.key(kernel)
        for count in (0, self.tokens):
            checked = (*key, _token_bucket(count))
            if kernel is DECODE or checked in PASSED or key in SET_ASIDE or not _can_check(self.weight, self.device):
                continue
            if count and checked in GIVEN_UP:
                continue
            try:
                with torch.no_grad():
                    fault = disagreement(kernel.multiply, self.weight, self.device, self.dtype, count)
            except InconclusiveCheck:
                raise
            except Exception as error:
                if is_out_of_memory(error):
                    GIVEN_UP.add(checked)
                    return None
                fault = f"failed with {first_line(error)}"
            if fault:
                SET_ASIDE[key] = fault
            else:
                PASSED.add(checked)
        return SET_ASIDE.get(key)

    def _lost_timing(self, kernel: Kernel) -> bool:
        """Return whether a later kernel was timed as the fastest, and has not been disabled since."""
        if self._fastest in (None, kernel.name):
            return False
        kernels = list(self._applicable())
        later = kernels[kernels.index(kernel) + 1 :]
        return any(other.name == self._fastest and self.key(other) not in SET_ASIDE for other in later)

    def candidates(self, for_timing: bool = False) -> Iterator[tuple[Kernel, str | None]]:
        """Yield each applicable kernel in order of priority, with the reason why it cannot run, or None."""
        for kernel in self._applicable():
            if kernel is not DECODE and is_plain_forced():
                yield kernel, f"is turned off by {PLAIN_SWITCH}"
            elif missing := kernel.missing_support(self.device):
                yield kernel, f"needs {missing}"
            elif kernel.must_win_timing and not for_timing and self._fastest is None:
                yield kernel, SET_ASIDE.get(self.key(kernel), "is used only after it has been timed as faster")
            elif self._lost_timing(kernel) or (kernel.must_win_timing and self._fastest not in (None, kernel.name)):
                yield kernel, "was timed as slower here"
            else:
                # If this weight cannot check the kernel, skip it until another layer of the same kind has.
                with contextlib.suppress(InconclusiveCheck):
                    yield kernel, self._fault(kernel)

    def first(self) -> Kernel:
        return next(kernel for kernel, reason in self.candidates() if reason is None)

    def _contenders(self) -> list[Kernel]:
        """The kernels to time, starting with the one that runs unless another is clearly faster."""
        first = self.first()
        if first.priority == NATIVE and not measurements.is_persistent():
            # A timing that is not saved could pick another kernel, and change the image, after a restart.
            return [first]
        others = [kernel for kernel, reason in self.candidates(first.priority != NATIVE) if reason is None]
        others.remove(first)
        return [first, *(kernel for kernel in others if kernel.must_win_timing or measurements.is_persistent())]

    def time_once(self, x: Tensor, bias: Tensor | None) -> None:
        if x.is_cpu or self._fastest or not _can_check(self.weight, self.device):
            return
        kernels = self._contenders()
        if len(kernels) > 1 and (self.device, self._timing_key) not in GIVEN_UP:
            try:
                jobs = [functools.partial(kernel.multiply, x, self.weight, bias) for kernel in kernels]
                times = measurements.seconds([*jobs], self.device)
                times[0] /= _MIN_SPEEDUP
                measurements.remember(self.device, self._timing_key, kernels[times.index(min(times))].name)
                self._fastest = measurements.recall(self.device, self._timing_key)
            except Exception:  # A kernel that fails on the real input fails again in `multiply`, which handles it.
                GIVEN_UP.add((self.device, self._timing_key))


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("Quant Core: %s", message)


@advising_on_memory()
def multiply(x: Tensor, weight: Packed, bias: Tensor | None, weight_only: bool = False) -> Tensor:
    """Compute `x @ W.T + bias` in the dtype of `x`. With `weight_only`, no kernel may quantize `x`."""
    rows, columns = weight.shape
    if x.shape[-1] != columns:
        raise RuntimeError(f"The input has {x.shape[-1]} features, but the quantized layer takes {columns}.")
    if x.numel() == 0:
        return x.new_empty((*x.shape[:-1], rows))
    if x.dtype == torch.float64:  # Some kernels would misread float64 data as float32.
        return multiply(x.float(), weight, bias, weight_only).double()
    flat = x.reshape(-1, columns).contiguous()
    bias = None if bias is None else bias.to(x.dtype)
    if weight_only and len(flat) == 1 and not weight.settings.get("full_precision"):
        # One token means text generation, where dequantizing would dominate. The `full_precision` kernels avoid it.
        weight = replace(weight, settings={**weight.settings, "full_precision": True})
    choice = _Choice(weight, x.device, x.dtype, weight_only, len(flat))
    choice.time_once(flat, bias)
    skipped: list[Kernel] = []
    failed: dict[tuple[object, ...], str] = {}
    for kernel, reason in choice.candidates():
        if reason is None:
            try:
                output = kernel.multiply(flat, weight, bias)
                break
            except Exception as error:
                if kernel is DECODE or is_out_of_memory(error):
                    raise
                failed[choice.key(kernel)] = f"failed with {first_line(error)}"
        skipped.append(kernel)
    # Failed kernels are disabled only after another has succeeded. If all fail, the input is at fault.
    SET_ASIDE.update(failed)
    for other in skipped:  # A kernel that the device does not support is named in the report, and needs no warning.
        if fault := SET_ASIDE.get(choice.key(other)):
            warn_once(
                f"on {x.device}, the kernel '{other.name}' {fault}. The slower '{kernel.name}' is used instead, so "
                "these layers take longer. Run the Check This Machine node to see which methods are fast here."
            )
    return output.to(x.dtype).reshape(*x.shape[:-1], rows)


def chosen_kernel(weight: Packed, device: torch.device, dtype: torch.dtype, tokens: int = 0) -> Kernel:
    """Return the kernel that would run for this weight."""
    return _Choice(weight, device, dtype, False, tokens).first()


def rounds_input(weight: Packed, device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the kernel that would run quantizes the activations."""
    return chosen_kernel(weight, device, dtype).rounds_input


def describe_kernel(
    weight: Packed, device: torch.device, dtype: torch.dtype, weight_only: bool = False, tokens: int = 0
) -> str:
    """Name the kernel that would run, and say why each kernel of a higher priority would not."""
    skipped: dict[str, str] = {}
    for kernel, reason in _Choice(weight, device, dtype, weight_only, tokens).candidates():
        if reason is None:
            break
        skipped.setdefault(reason, kernel.name)
    description = kernel.name
    if backend := kernel.backend(device):
        description += f", by its {backend} backend"
    if skipped:
        causes = "; ".join(f"{name} {reason}" for reason, name in skipped.items())
        description += f" (fallback: {causes})"
    return description
