"""What LoRAs add to a full-width int8 Flux block, through ComfyUI's patcher and the Quantize Model node."""

import asyncio
import functools
import importlib
import os
import sys
from pathlib import Path
from typing import Any

import torch
from timing import medians, print_table
from torch import nn

WIDTH, HEADS, RANK, TEXT_TOKENS = 3072, 24, 32, 256


def _quantize_node(device: torch.device) -> Any:
    sys.path.insert(0, os.environ["COMFYUI_ROOT"])
    importlib.import_module("comfy.cli_args").args.cpu = device.type == "cpu"
    host = importlib.import_module("nodes")
    asyncio.run(host.load_custom_node(str(Path(__file__).resolve().parent.parent)))
    return host.NODE_CLASS_MAPPINGS["QuantCoreQuantizeModel"]


def lora_cost(device: torch.device, dtype: torch.dtype, tokens: int, rounds: int) -> None:
    node = _quantize_node(device)
    import comfy.ops
    from comfy.ldm.flux.layers import DoubleStreamBlock, EmbedND
    from comfy.model_patcher import ModelPatcher
    from comfy.weight_adapter import LoRAAdapter

    block = DoubleStreamBlock(WIDTH, HEADS, 4.0, qkv_bias=True, dtype=dtype, operations=comfy.ops.manual_cast)
    for parameter in block.requires_grad_(False).parameters():
        parameter.normal_(std=0.02)
    model: Any = nn.ModuleDict({"blocks": nn.ModuleList([block])})
    model.manual_cast_dtype = dtype
    source = ModelPatcher(model, device, torch.device("cpu"))
    shapes = {key: weight.shape for key, weight in model.state_dict().items() if weight.ndim == 2}

    patchers = {}
    for label, count in {"no LoRA": 0, "one LoRA": 1, "four LoRAs": 4}.items():
        patchers[label] = node.execute(source, method={"method": "comfy_kitchen_int8_w8a8"})[0]
        for _ in range(count):
            pairs = {key: (torch.randn(o, RANK) / 100, torch.randn(RANK, i) / 100) for key, (o, i) in shapes.items()}
            patches = {key: LoRAAdapter(set(), (*pair, None, None, None, None)) for key, pair in pairs.items()}
            patchers[label].add_patches(patches)

    image, text, vector = (
        torch.randn(shape, device=device, dtype=dtype)
        for shape in ((1, tokens - TEXT_TOKENS, WIDTH), (1, TEXT_TOKENS, WIDTH), (1, WIDTH))
    )
    positions = EmbedND(WIDTH // HEADS, 10000, [16, 56, 56])(torch.rand(1, tokens, 3, device=device) * 64)

    def step(loaded: Any) -> None:
        loaded["blocks"][0](image.clone(), text.clone(), vector, positions)

    contenders = {label: functools.partial(step, patcher.patch_model(device)) for label, patcher in patchers.items()}
    times = medians(contenders, device, rounds)
    rows = [
        [label, f"{1000 * seconds:.0f}", f"{seconds / times['no LoRA'] - 1:+.0%}"] for label, seconds in times.items()
    ]
    print_table(f"An int8 Flux double block, {tokens} tokens, LoRAs of rank {RANK}", ["", "ms", "Added"], rows)
