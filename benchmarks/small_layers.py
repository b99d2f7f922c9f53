"""Benchmark of a step of the demo's small Flux, where the overhead of a call counts as much as the matmul."""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import comfy_host
import torch
from peers import INT8, RUNGS
from timing import medians, print_table

STEPS = 4


def samplers(nodes: Any, methods: Sequence[str]) -> dict[str, Callable[[], object]]:
    """For float and for each method, a job that samples the demo's four pictures. The weights are random."""
    sys.path.append(str(comfy_host.ROOT / "scripts"))
    train, codec, host = map(importlib.import_module, ("demo_pack.train", "demo_pack.codec", "nodes"))
    source = importlib.import_module("comfy.sd").load_diffusion_model_state_dict(train.build_flux().state_dict())
    models = {"float": source}
    for method in methods:
        models[f"`{method}`"] = nodes["QuantCoreQuantizeModel"].execute(source, method={"method": method})[0]
    text, pooled = codec.embed([0, 1, 2, 3], train.PROMPT_WIDTH, train.PROMPT_WIDTH)
    prompts, latent = [[text, {"pooled_output": pooled}]], {"samples": torch.zeros(4, 16, 16, 16)}
    importlib.import_module("comfy.utils").set_progress_bar_enabled(False)
    settings = (0, STEPS, 1.0, "euler", "simple", prompts, prompts, latent)
    return {name: functools.partial(host.KSampler().sample, model, *settings) for name, model in models.items()}


def step_times(nodes: Any, methods: Sequence[str], device: torch.device, rounds: int) -> None:
    times = medians(samplers(nodes, [name for name in (INT8, *RUNGS) if name in methods]), device, 3 * rounds)
    rows = [[name, f"{1000 * time / STEPS:.1f}", f"{times['float'] / time:.2f}"] for name, time in times.items()]
    print_table("The demo's small Flux", ["Method", "ms a step", "Speed as a multiple of float's"], rows)
