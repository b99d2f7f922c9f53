"""Choose a kernel, and fall back to the next when it fails or is wrong."""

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
from ..packed import Packed
from ..support.devices import advising_on_memory, is_out_of_memory
from . import measurements
from .check import CannotTell, disagreement
from .decoded import decoded_product, in_slabs, spare_bytes

logger = logging.getLogger("quant_core")
NATIVE, SUBSTITUTE, DECODING = 10, 20, 30
"""Priorities: a library's own product, the same sums in plain torch, and a faster way to decode."""
PLAIN_SWITCH = "QUANT_CORE_PLAIN"
"""With this environment variable at 1, every layer is decoded and multiplied in float."""
_TOKEN_CLASSES = (1, 32, 512, 4096)
"""A kernel is checked and timed once for the counts up to each of these. The last stands for all larger ones too."""
_LEAST_GAIN = 1.25
"""How much faster a later kernel must be to take the place of the first."""
_PIECE_BYTES = 16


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
    emulates: bool = False
    """It gives the numbers of the method's own kernel without its speed, as by expanding the weight in torch."""
    decodes_whole: bool = False
    """It makes the whole float weight, and so gives way where decoding in slabs is faster."""
    priority: int = 100
    """A layout's kernels are tried from the lowest number up."""
    backend: Callable[[torch.device], str] = lambda device: ""
    """Whose code it runs there, if that varies."""
    in_pieces: bool = False
    """It makes several float32 copies of its input and output, so on a GPU it gets a share of the tokens at a time."""
    must_win_timing: bool = False
    """It may well be slower than decoding, so it runs only where a timing has shown that it is faster."""

    @property
    def is_fallback(self) -> bool:
        """Whether it saves only memory, because it multiplies in float or emulates the method's own kernel."""
        return self.emulates or not self.rounds_input

    def multiply(self, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
        step = (
            len(x)
            if x.is_cpu or not self.in_pieces
            else max(256, spare_bytes(x, weight) // (_PIECE_BYTES * sum(weight.shape)))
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
"""Kernels that have failed or been wrong, and how. Each is set aside only for that device, dtype and kind of weight."""
PASSED: set[tuple[object, ...]] = set()
GIVEN_UP: set[tuple[object, ...]] = set()
"""Timings, and checks at real size, that found no memory. Trying again would slow every step."""


def register_kernel(layout: str, kernel: Kernel) -> None:
    bisect.insort(KERNELS.setdefault(layout, []), kernel, key=lambda kernel: kernel.priority)


def _token_class(tokens: int) -> int:
    return _TOKEN_CLASSES[bisect.bisect_left(_TOKEN_CLASSES, tokens)] if tokens else 0


def _can_check(weight: Packed, device: torch.device) -> bool:
    if device.type == "cuda" and (not torch.cuda.is_available() or torch.cuda.is_current_stream_capturing()):
        return False  # The check reads its result, which the capture of a CUDA graph does not allow.
    return device.type != "meta" and not weight.codes.is_meta


def is_plain_forced() -> bool:
    return os.environ.get(PLAIN_SWITCH, "").strip(" \"'").lower() not in ("", "0", "false", "off", "no")


class _Choice:
    """The choice of a kernel for one kind of product. `tokens` is 0 where there is no input yet."""

    def __init__(
        self, weight: Packed, device: torch.device, dtype: torch.dtype, weight_only: bool, tokens: int = 0
    ) -> None:
        self.weight, self.device, self.dtype = weight, device, dtype
        self.weight_only, self.tokens = weight_only, min(tokens, _TOKEN_CLASSES[-1])
        self._kind = (weight.layout, weight.shape, repr(weight.settings), *weight.parts, device, dtype)
        # A CPU is never timed, so that a file gives the same picture there in every run.
        self._fastest = None if device.type == "cpu" else measurements.recall(device, self._subject)

    def key(self, kernel: Kernel) -> tuple[object, ...]:
        return (kernel.name, *self._kind)

    @property
    def _subject(self) -> str:
        settings = zlib.crc32(repr((self.weight.settings, *self.weight.parts, self.weight_only)).encode())
        tokens = _token_class(self.tokens) or _TOKEN_CLASSES[-1]
        return f"{self.weight.layout} {self.weight.shape} {settings:x} {self.dtype}, {tokens} tokens"

    def _meant(self) -> Iterator[Kernel]:
        weight, device = self.weight, self.device
        weight_only = self.weight_only or bool(weight.settings.get("full_precision"))
        for kernel in KERNELS.get(weight.layout, ()):
            if (weight_only and kernel.rounds_input) or (kernel.decodes_whole and in_slabs(weight, device)):
                continue
            if kernel.applies(weight, device):
                yield kernel
        yield DECODE

    def _fault(self, kernel: Kernel) -> str | None:
        """Why the kernel is set aside, if it is. It is checked on a small piece, then at each class of real size."""
        key = self.key(kernel)
        for count in (0, self.tokens):
            checked = (*key, _token_class(count))
            if kernel is DECODE or checked in PASSED or key in SET_ASIDE or not _can_check(self.weight, self.device):
                continue
            if count and checked in GIVEN_UP:
                continue
            try:
                with torch.no_grad():
                    fault = disagreement(kernel.multiply, self.weight, self.device, self.dtype, count)
            except CannotTell:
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

    def _is_outrun(self, kernel: Kernel) -> bool:
        """Whether a kernel that comes after this one was timed as the fastest, and has not been set aside since."""
        if self._fastest in (None, kernel.name):
            return False
        kernels = list(self._meant())
        later = kernels[kernels.index(kernel) + 1 :]
        return any(other.name == self._fastest and self.key(other) not in SET_ASIDE for other in later)

    def candidates(self, for_timing: bool = False) -> Iterator[tuple[Kernel, str | None]]:
        """Each kernel that is meant for the weight, with the reason why it does not run, if any."""
        for kernel in self._meant():
            if kernel is not DECODE and is_plain_forced():
                yield kernel, f"is turned off by {PLAIN_SWITCH}"
            elif missing := kernel.missing_support(self.device):
                yield kernel, f"needs {missing}"
            elif kernel.must_win_timing and not for_timing and self._fastest is None:
                yield kernel, SET_ASIDE.get(self.key(kernel), "runs only once it has won a timing")
            elif self._is_outrun(kernel) or (kernel.must_win_timing and self._fastest not in (None, kernel.name)):
                yield kernel, "was timed as slower here"
            else:
                # One that this weight cannot check is not used until another layer of its kind has.
                with contextlib.suppress(CannotTell):
                    yield kernel, self._fault(kernel)

    def first(self) -> Kernel:
        return next(kernel for kernel, reason in self.candidates() if reason is None)

    def _contenders(self) -> list[Kernel]:
        """The kernels to time, starting with the one that runs unless another is clearly faster."""
        first = self.first()
        if first.priority == NATIVE and not measurements.is_kept():
            return [first]  # A timing that is not kept could change the picture after a restart.
        others = [kernel for kernel, reason in self.candidates(first.priority != NATIVE) if reason is None]
        others.remove(first)
        return [first, *(kernel for kernel in others if kernel.must_win_timing or measurements.is_kept())]

    def time_once(self, x: Tensor, bias: Tensor | None) -> None:
        if x.is_cpu or self._fastest or not _can_check(self.weight, self.device):
            return
        kernels = self._contenders()
        if len(kernels) > 1 and (self.device, self._subject) not in GIVEN_UP:
            try:
                jobs = [functools.partial(kernel.multiply, x, self.weight, bias) for kernel in kernels]
                times = measurements.seconds([*jobs], self.device)
                times[0] /= _LEAST_GAIN
                measurements.remember(self.device, self._subject, kernels[times.index(min(times))].name)
                self._fastest = measurements.recall(self.device, self._subject)
            except Exception:  # A kernel that fails on the real input fails again in the product, which deals with it.
                GIVEN_UP.add((self.device, self._subject))


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("Quant Core: %s", message)


@advising_on_memory()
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
    if weight_only and len(flat) == 1 and not weight.settings.get("full_precision"):
        # Text is being generated. Decoding would be nearly all of the cost, so the kernels for such weights may run.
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
    # Kernels are set aside only after one has succeeded. If all fail, the input is at fault.
    SET_ASIDE.update(failed)
    for other in skipped:  # One that the device simply lacks is no warning. The report tells of it.
        if fault := SET_ASIDE.get(choice.key(other)):
            warn_once(f"on {x.device}, '{other.name}' {fault}. Falling back to the slower '{kernel.name}'.")
    return output.to(x.dtype).reshape(*x.shape[:-1], rows)


def chosen_kernel(weight: Packed, device: torch.device, dtype: torch.dtype, tokens: int = 0) -> Kernel:
    """The kernel that would run."""
    return _Choice(weight, device, dtype, False, tokens).first()


def rounds_input(weight: Packed, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernel that would run rounds the activations."""
    return chosen_kernel(weight, device, dtype).rounds_input


def describe_kernel(
    weight: Packed, device: torch.device, dtype: torch.dtype, weight_only: bool = False, tokens: int = 0
) -> str:
    """The kernel that would run, and why any faster one would not."""
    passed: dict[str, str] = {}
    for kernel, reason in _Choice(weight, device, dtype, weight_only, tokens).candidates():
        if reason is None:
            break
        passed.setdefault(reason, kernel.name)
    backend, causes = kernel.backend(device), "; ".join(f"{name} {reason}" for reason, name in passed.items())
    return kernel.name + (backend and f", by its {backend} backend") + (causes and f" (fallback: {causes})")
