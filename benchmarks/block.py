"""Benchmarks on full-width Flux blocks: each method's speed, and the time that LoRAs add through ComfyUI's patcher."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import comfy_host
import torch
from layer import Speeds, pair
from peers import ours, peer_of
from timing import medians, print_table
from torch import Tensor, nn

WIDTH, HEADS, RANK, TEXT_TOKENS = 3072, 24, 32, 256


def _positions(tokens: int, device: torch.device) -> Tensor:
    from comfy.ldm.flux.layers import EmbedND

    return EmbedND(WIDTH // HEADS, 10000, [16, 56, 56])(torch.rand(1, tokens, 3, device=device) * 64)


def _with_layers(block: nn.Module, layers: Mapping[str, nn.Module]) -> nn.Module:
    return copy.deepcopy(block, {id(block.get_submodule(name)): layer for name, layer in layers.items()})


def block_speeds(
    results: Mapping[str, Speeds], device: torch.device, dtype: torch.dtype, tokens: int, rounds: int
) -> None:
    """Time a single block. `results` are the timings on one layer, which show which peers are too slow to include."""
    from comfy.ldm.flux.layers import SingleStreamBlock

    block = SingleStreamBlock(WIDTH, HEADS, dtype=dtype, device=device, operations=nn).requires_grad_(False)
    floats = {name: layer for name, layer in block.named_modules() if isinstance(layer, nn.Linear)}
    x, vector = (torch.randn(shape, device=device, dtype=dtype) for shape in ((1, tokens, WIDTH), (1, WIDTH)))
    positions = _positions(tokens, device)

    def step(module: nn.Module) -> Callable[[], object]:
        return lambda: module(x.clone(), vector, positions)

    rows = []
    for method, speeds in results.items():
        packed = {name: ours(method, layer) for name, layer in floats.items()}
        contenders = {"float": step(block), "own": step(_with_layers(block, packed))}
        if speeds.peer_is_worth_timing and (peer := peer_of(packed["linear1"])):
            theirs = {name: peer[1](layer, packed[name]) for name, layer in floats.items()}
            contenders["peer"] = step(_with_layers(block, theirs))
        times = medians(contenders, device, rounds)
        ratios = {name: times["float"] / seconds for name, seconds in times.items()}
        rows.append([f"`{method}`", pair(ratios["own"], ratios.get("peer"))])
    print_table(f"A Flux single block, {tokens} tokens: speed as a multiple of float's", ["Method", "Speed"], rows)


def lora_cost(device: torch.device, dtype: torch.dtype, tokens: int, rounds: int) -> None:
    node = comfy_host.start(device)["QuantCoreQuantizeModel"]
    import comfy.ops
    from comfy.ldm.flux.layers import DoubleStreamBlock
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
    positions = _positions(tokens, device)

    def step(loaded: Any) -> None:
        loaded["blocks"][0](image.clone(), text.clone(), vector, positions)

    contenders = {label: functools.partial(step, patcher.patch_model(device)) for label, patcher in patchers.items()}
    times = medians(contenders, device, rounds)
    rows = [
        [label, f"{1000 * seconds:.0f}", f"{seconds / times['no LoRA'] - 1:+.0%}"] for label, seconds in times.items()
    ]
    print_table(f"An int8 Flux double block, {tokens} tokens, LoRAs of rank {RANK}", ["", "ms", "Added"], rows)
