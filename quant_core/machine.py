"""Implements Check This Machine, which tests each method's kernel for correctness and speed without a model."""

import functools
import platform
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import Tensor

from .backends import PackedBackend
from .errors import first_line, format_size
from .kernels import choice, describe_kernel, measurements, multiply
from .kernels.check import disagreement
from .planning.guidance import FAST_FROM, remember_speed
from .registry import build_backend
from .support.devices import on_device_or_cpu
from .support.libraries import versions

INT8, W4A8, NVFP4, FP8 = (
    "comfy_kitchen_int8_w8a8",
    "comfy_kitchen_int4_w4a8",
    "fouroversix_nvfp4",
    "comfy_kitchen_fp8_w8a8",
)
METHODS = (INT8, *(f"comfy_kitchen_int{bits}_w{bits}a8" for bits in (3, 4, 5, 6)), NVFP4, FP8)
SIZES = {"cpu": (2048, 1024), "other": (3072, 4096)}
"""For each device type, the width of the square test layer and the number of tokens."""


@dataclass(frozen=True)
class MethodCheck:
    """The result of testing one method."""

    method: str
    kernel: str = ""
    fault: str | None = None
    """What went wrong, or None if the kernel's result agrees with multiplying by the decoded weight."""
    speed: float = 0.0
    """The speed of the kernel that ran, as a multiple of the float layer's."""
    is_fallback: bool = False
    """Whether a fallback ran in place of the method's own kernel."""

    @property
    def kernel_speed(self) -> float:
        """The speed of the method's own kernel, or 0 if that did not run or was wrong."""
        return 0.0 if self.fault or self.is_fallback else self.speed

    def __str__(self) -> str:
        speed = f"{self.speed:.2f} x float" if self.speed else "not timed"
        kernel = f"{self.kernel}; a fallback, not the method's own kernel" if self.is_fallback else self.kernel
        return f"{self.method}: {speed}, {self.fault or 'result correct'}\n    {kernel}".rstrip()


def _try(method: str, weight: Tensor, x: Tensor) -> MethodCheck:
    backend = build_backend(method, {})
    assert isinstance(backend, PackedBackend)
    packed = on_device_or_cpu(lambda on: backend.config.pack(weight.to(on), x.dtype), x.device)[0].to(x.device)
    multiply(x, packed, None)  # Its first use checks the kernels, and chooses among them.
    fault = disagreement(multiply, packed, x.device, x.dtype, len(x))
    jobs: list[Callable[[], object]] = [
        functools.partial(torch.nn.functional.linear, x, weight),
        lambda: multiply(x, packed, None),
    ]
    plain, own = measurements.seconds(jobs, x.device, rounds=5)
    is_fallback = choice.chosen_kernel(packed, x.device, x.dtype, len(x)).is_fallback
    return MethodCheck(
        method, describe_kernel(packed, x.device, x.dtype, tokens=len(x)), fault, plain / own, is_fallback
    )


def _facts(device: torch.device, host: str, folder: Path) -> list[str]:
    card, ram = measurements.device_name(device), psutil.virtual_memory()
    if device.type == "cuda":
        free, total = map(format_size, torch.cuda.mem_get_info(device))
        card += ", capability {}.{}, {} free of {}".format(*torch.cuda.get_device_capability(device), free, total)
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda or 'none'}"
    return [
        f"ComfyUI: {host}",
        f"System: {platform.system()} {platform.release()}, Python {platform.python_version()}, {toolkit}",
        f"Libraries: {versions()}",
        f"Device: {card}",
        f"RAM: {format_size(ram.available)} free of {format_size(ram.total)}",
        f"Disk: {format_size(shutil.disk_usage(folder).free)} free",
    ]


def advice(findings: list[MethodCheck]) -> list[str]:
    """Recommend the most accurate method at each size, unless it is slow here and the alternative is fast."""
    speeds = {finding.method: 0 if finding.fault else finding.speed for finding in findings}
    fast = {finding.method for finding in findings if finding.kernel_speed >= FAST_FROM}
    lines = []
    for size, best, other in (("half the size", INT8, FP8), ("about a quarter of the size", W4A8, NVFP4)):
        method = other if (other in fast and best not in fast) or not speeds[best] else best
        effect = f"{speeds[method]:.1f} times as fast as float" if method in fast else "which saves memory but not time"
        lines.append(
            f"For {size}, use {method}, {effect}."
            if speeds[method]
            else f"For {size}, nothing works here. Please report that."
        )
    if slow := [method for method in METHODS[1:5] if speeds[method] < speeds[INT8] / 2]:
        lines.append(f"Far slower than int8 here: {', '.join(slow)}.")
    return lines


def check_machine(
    device: torch.device,
    dtype: torch.dtype,
    host: str,
    folder: Path,
    advance: Callable[[float], object] = lambda share: None,
) -> str:
    """Return the report. `folder` is where models would be written. Later advice on methods uses these speeds."""
    facts, (side, tokens) = _facts(device, host, folder), SIZES.get(device.type, SIZES["other"])
    generator, findings = torch.Generator("cpu").manual_seed(0), []
    weight, x = (torch.randn(rows, side, generator=generator, device="cpu") for rows in (side, tokens))
    weight, x = (weight / side**0.5).to(device, dtype), x.to(device, dtype)
    for index, method in enumerate(METHODS):
        try:
            with torch.no_grad():
                findings.append(_try(method, weight, x))
        except Exception as error:  # A failure is a finding to report.
            findings.append(MethodCheck(method, fault=f"failed with {first_line(error)}"))
        if not choice.is_plain_forced():
            for name in (method, "comfy_kitchen_nvfp4") if method == NVFP4 else (method,):
                remember_speed(name, device, findings[-1].kernel_speed)
        advance((index + 1) / len(METHODS))
    heading = f"Tested on a {side} x {side} Linear layer with {tokens} tokens, in {str(dtype).removeprefix('torch.')}:"
    block = [*facts, "", heading, *map(str, findings)]
    return "\n".join(["What to use here", *advice(findings), "", "To paste into a bug report:", "```", *block, "```"])
