"""Measure sensitivity without gradients: add noise to some layers' outputs, and see how much reaches the model's.

A forward pass for each layer would take too long. So one is made for each kind of layer in a stack of blocks, and one
for each band of its depth. Each kind's noise is divided among its layers in proportion to that of their bands.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..support.cancel import check_cancel
from .replay import tensors_in

_NOISE = 0.1
"""As much as rounding to 4 bits makes, and so well above the rounding of bfloat16."""
_BANDS = 12
_NOISE_TOKENS = 127
_PLACE = re.compile(r"(.*?(?<![^.]))(\d+)(?![^.])(.*)")


def _stacks(names: Collection[str]) -> list[dict[str, tuple[str, int]]]:
    """For each stack, its layers' kinds and bands. Bands are narrow at both ends, where blocks differ most."""
    places: dict[str, dict[str, tuple[str, int]]] = {}
    for name in names:
        head, number, kind = found.groups() if (found := _PLACE.fullmatch(name)) else (name, "0", "")
        places.setdefault(head, {})[name] = (kind, int(number))
    for stack in places.values():
        if (last := max(number for _, number in stack.values())) >= _BANDS:
            for name, (kind, number) in stack.items():
                stack[name] = (kind, round((_BANDS - 1) * math.acos(1 - 2 * number / last) / math.pi))
    return list(places.values())


def measure_by_noise(
    model: nn.Module, arguments: tuple[Any, Any], layers: Mapping[str, nn.Module], sizes: Mapping[str, float], seed: int
) -> dict[str, float]:
    """What `measure_sensitivity` gives, more coarsely. `sizes` are the root mean squares of the weights."""
    generator, called = torch.Generator("cpu").manual_seed(seed % 2**63), dict[str, None]()

    def add_noise(name: str, strength: float, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        called[name] = None
        if not strength:
            return output
        x = args[0] if args else kwargs["input"]
        lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32) * (strength * sizes[name])
        pool = torch.randn(_NOISE_TOKENS, output.shape[-1], generator=generator, device="cpu").to(output)
        noise = pool[torch.arange(lengths.numel(), device=output.device) % _NOISE_TOKENS].view(output.shape)
        return noise.mul_(lengths.to(output)).add_(output)

    def run(names: Collection[str], strength: float) -> Tensor:
        check_cancel()
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), arguments)
        with ExitStack() as hooks, torch.no_grad():
            for name in names:
                hook = functools.partial(add_noise, name, strength)
                hooks.enter_context(layers[name].register_forward_hook(hook, with_kwargs=True))
            outputs = tensors_in(model.forward(*args, **kwargs))
        return torch.cat([output.float().flatten().cpu() for output in outputs if output.is_floating_point()])

    clean = run(layers, 0)

    @functools.cache
    def arriving(*names: str) -> float:
        return ((run(names, _NOISE) - clean).square().sum() / clean.square().sum()).item() / _NOISE**2

    measured = {}
    for stack in _stacks(called):
        for name, (kind, band) in stack.items():
            of_kind = [other for other, place in stack.items() if place[0] == kind]
            if len(of_kind) == 1:
                measured[name] = arriving(name)
                continue
            counts = Counter(stack[other][1] for other in of_kind)
            members = {band: [other for other, place in stack.items() if place[1] == band] for band in counts}
            density = {band: arriving(*names) / len(names) for band, names in members.items()}
            total = sum(density[band] * count for band, count in counts.items())
            measured[name] = arriving(*of_kind) * density[band] / total if total else 0.0
    if not 0 < sum(measured.values()) < math.inf:
        raise RuntimeError("noise in its layers does not reach its output, or the output is not finite")
    return measured
