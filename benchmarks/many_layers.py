"""Benchmark of how each job's time grows with the number of layers, on layers too small to cost time themselves."""

import contextlib
import functools
import importlib
import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy_host
import torch
from safetensors.torch import save_file
from timing import medians, print_table
from torch import nn

from quant_core import QuantizeConfig, load_prequantized
from quant_core.cli import main

COUNTS = (300, 3000)
INT8 = "comfy_kitchen_int8_w8a8"


def _module(count: int) -> nn.Module:
    blocks = (nn.ModuleDict({f"layer{i}": nn.Linear(128, 16) for i in range(10)}) for _ in range(count // 10))
    return nn.ModuleDict({"blocks": nn.ModuleList(blocks)})


def _saved(count: int, method: str, folder: Path) -> Path:
    config, path = QuantizeConfig(method), folder / f"{method}_{count}.safetensors"
    tensors, metadata = config.flatten_state_dict(config.quantize_model(_module(count)).state_dict())
    save_file(tensors, path, metadata)
    return path


def _command(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        if main(list(map(str, arguments))):
            raise SystemExit(f"quant-core {arguments[0]} failed.")


def jobs(nodes: Any, count: int, folder: Path) -> dict[str, Callable[[], object]]:
    model, source, cpu = _module(count), folder / f"float_{count}.safetensors", torch.device("cpu")
    save_file(model.state_dict(), source)
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    patcher = importlib.import_module("comfy.model_patcher").ModelPatcher(
        nn.ModuleDict({"diffusion_model": model}), cpu, cpu
    )
    packed, foreign = _saved(count, INT8, folder), _saved(count, "compressed_tensors_int8", folder)
    options = ("--force", "--no-protect-sensitive")

    def in_the_node() -> None:
        comfy_host.new_temp_folder()
        nodes["QuantCoreQuantizeModel"].execute(patcher, protect_sensitive=False, method={"method": INT8})

    return {
        "Quantize Model, with its panel": in_the_node,
        "`quantize_model`, with every layer named": lambda: QuantizeConfig(INT8, target_modules=names).quantize_model(
            _module(count)
        ),
        "`load_prequantized`": lambda: load_prequantized(_module(count), packed),
        "`quant-core quantize`": functools.partial(_command, "quantize", source, folder / "out.safetensors", *options),
        "`quant-core inspect`, of compressed-tensors": functools.partial(_command, "inspect", foreign),
    }


def growth(nodes: Any, rounds: int) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        few, many = (jobs(nodes, count, Path(folder)) for count in COUNTS)
        times = {name: medians({"few": few[name], "many": many[name]}, torch.device("cpu"), rounds) for name in few}
    rows = [[name, f"{t['few']:.2f} s", f"{t['many'] / t['few']:.1f}"] for name, t in times.items()]
    print_table("Ten times the layers", ["Job", f"{COUNTS[0]} layers", f"{COUNTS[1]}, as a multiple"], rows)
