"""Benchmark of quantizing one Flux-sized weight: its size, error, time and memory."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence

import psutil
import torch
from layer import WIDTH
from memory import watching
from peers import GGUF_TYPES, RUNGS, kitchen_rounded, ours
from timing import medians, print_table
from torch import Tensor, nn

from quant_core.dialects.adoption import adopt
from quant_core.pipeline.measure import weight_error
from quant_core.tensor import true_bytes


def _peak(work: Callable[[], object], device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        start = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - start
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # Freed memory that glibc still holds would hide the growth.
    with watching(psutil.Process()) as peak:
        work()
    return max(0, peak.bytes - peak.start)


def _packed(method: str, layer: nn.Linear) -> Tensor:
    return ours(method, layer).weight


def packing_cost(methods: Sequence[str], device: torch.device, rounds: int) -> None:
    layer = nn.Linear(WIDTH, WIDTH, bias=False, device=device, dtype=torch.bfloat16).requires_grad_(False)
    layer.weight.copy_(torch.distributions.StudentT(6).sample((WIDTH, WIDTH)) * 0.02)
    jobs: dict[str, Callable[[], Tensor]] = {}
    for method in methods:
        jobs[method] = functools.partial(_packed, method, layer)
        if method in RUNGS:
            jobs[f"{method}, by comfy-kitchen"] = functools.partial(kitchen_rounded, layer.weight, RUNGS[method])
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    times = medians({method: job for method, job in jobs.items() if method not in GGUF_TYPES}, device, rounds)
    torch.set_num_threads(threads)
    rows = []
    for method, job in jobs.items():
        packed, size = adopt(job()), layer.weight.nbytes
        rows.append(
            [f"`{method}`", f"{true_bytes(packed) / size:.1%}", f"{weight_error(layer.weight, packed):.2%}", "", ""]
        )
        if method in times:
            rows[-1][-2:] = f"{WIDTH * WIDTH / times[method] / 1e6:.0f}", f"{_peak(job, device) / size:.1f}"
    print_table(
        f"Quantizing a {WIDTH} x {WIDTH} bf16 weight from Student's t(6), with one thread",
        ["Method", "Share of bf16", "Weight error", "Million weights a second", "Peak memory, in weights"],
        rows,
    )
