"""Benchmark of the private memory that Quantize Model's result takes, and of the time to find it in the cache."""

import functools
import importlib
from typing import Any

import comfy_host
import psutil
import torch
from memory import private_bytes
from timing import medians, print_table
from torch import nn

METHODS = ("comfy_kitchen_int8_w8a8", "comfy_kitchen_int4_w4a8")


def _afresh(job: Any) -> Any:
    comfy_host.new_temp_folder()
    return job()


def repeat_cost(nodes: Any, rounds: int) -> None:
    """The original model is in RAM here, which is the worst case: all of it is read to compute the cache key."""
    cpu, process, rows = torch.device("cpu"), psutil.Process(), []
    blocks = nn.ModuleList(nn.Linear(2048, 2048, dtype=torch.bfloat16) for _ in range(24))
    model = nn.ModuleDict({"diffusion_model": nn.ModuleDict({"blocks": blocks})})
    patcher = importlib.import_module("comfy.model_patcher").ModelPatcher(model, cpu, cpu)
    for method in METHODS:
        node = nodes["QuantCoreQuantizeModel"]
        job = functools.partial(node.execute, patcher, protect_sensitive=False, method={"method": method})
        times = medians({"first": functools.partial(_afresh, job), "repeat": job}, cpu, rounds)
        before = private_bytes(process)
        result = _afresh(job)[0]
        growth, size = private_bytes(process) - before, result.model_size()
        shares = (growth / size, times["repeat"] / times["first"])
        rows.append([f"`{method}`", f"{size / 1e6:.0f} MB", *(f"{share:.0%}" for share in shares)])
    print_table("A result in a file", ["Method", "Result", "Growth of private memory", "A repeat's time"], rows)
