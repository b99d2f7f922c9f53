"""Benchmark of one Flux-sized Linear: each method's speed against float and against its peer (see `peers`)."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from peers import INT8, RUNGS, ours, peer_of
from timing import medians, print_table
from torch import nn

from quant_core.kernels import describe_kernel
from quant_core.tensor import unwrap

WIDTH = 3072
MIN_PEER_SPEED = 0.1
"""A peer below this share of float's speed is left out of the longer runs."""
_LIMIT = "`torch._int_mm` alone"


@dataclass
class Speeds:
    """One method's speeds and its peer's, as multiples of float's speed, by the number of tokens."""

    kernel: str
    peer_name: str = ""
    own: dict[int, float] = field(default_factory=dict)
    peer: dict[int, float] = field(default_factory=dict)

    @property
    def peer_is_worth_timing(self) -> bool:
        return bool(self.peer_name) and all(speed > MIN_PEER_SPEED for tokens, speed in self.peer.items() if tokens > 1)


def pair(own: float, peer: float | None) -> str:
    return f"{own:.2f}" if peer is None else f"{own:.2f} ({peer:.2f})"


def _heading(tokens: Sequence[int]) -> list[str]:
    return ["Method", *("1 token" if count == 1 else f"{count} tokens" for count in tokens)]


def _measure(method: str, layer: nn.Linear, tokens: Sequence[int], rounds: int) -> Speeds:
    device, dtype, packed = layer.weight.device, layer.weight.dtype, ours(method, layer)
    speeds = Speeds(describe_kernel(unwrap(packed.weight), device, dtype).partition(" (")[0])
    if peer := peer_of(packed):
        try:
            theirs = peer[1](layer, packed)
            theirs(torch.ones(1, WIDTH, device=device, dtype=dtype))
            speeds.peer_name = peer[0]
        except Exception:  # The library has no kernel for this device.
            pass
    for count in tokens:
        layers = {"float": layer, "own": packed} | ({"peer": theirs} if speeds.peer_is_worth_timing else {})
        x = torch.randn(count, WIDTH, device=device, dtype=dtype)
        times = medians({name: functools.partial(module, x) for name, module in layers.items()}, device, rounds)
        speeds.own[count] = times["float"] / times["own"]
        if "peer" in times:
            speeds.peer[count] = times["float"] / times["peer"]
    return speeds


def layer_speeds(
    methods: Sequence[str], device: torch.device, dtype: torch.dtype, tokens: Sequence[int], rounds: int
) -> dict[str, Speeds]:
    layer = nn.Linear(WIDTH, WIDTH, device=device, dtype=dtype).requires_grad_(False)
    results = {method: _measure(method, layer, tokens, rounds) for method in methods}
    print_table(
        f"Linear {WIDTH} x {WIDTH}: speed as a multiple of float's, with the peer's in brackets",
        [*_heading(tokens), "Peer", "Kernel"],
        [
            [f"`{method}`", *(pair(s.own[count], s.peer.get(count)) for count in tokens), s.peer_name, s.kernel]
            for method, s in results.items()
        ],
    )
    return results


def integer_limit(
    methods: Sequence[str], device: torch.device, dtype: torch.dtype, tokens: Sequence[int], rounds: int
) -> None:
    """Time int8 and W3A8 to W6A8 against the bare integer matmul. All rows take turns, so they are comparable."""
    layer = nn.Linear(WIDTH, WIDTH, device=device, dtype=dtype).requires_grad_(False)
    layers = {f"`{method}`": ours(method, layer) for method in (INT8, *RUNGS) if method in methods}
    if not layers:
        return
    codes = torch.randint(-127, 128, (WIDTH, WIDTH), dtype=torch.int8, device=device)
    rows = {name: [name] for name in (_LIMIT, *layers)}
    for count in tokens:
        x = torch.randn(count, WIDTH, device=device, dtype=dtype)
        rounded = codes[:1].repeat(count if device.type == "cpu" else max(count, 32), 1)  # CUDA refuses few rows.
        jobs = {name: functools.partial(module, x) for name, module in {"float": layer, **layers}.items()}
        times = medians(jobs | {_LIMIT: functools.partial(torch._int_mm, rounded, codes.t())}, device, 3 * rounds)
        for name, row in rows.items():
            row.append(f"{times['float'] / times[name]:.2f}")
    print_table("The ladder and its limit, as multiples of float's speed", _heading(tokens), list(rows.values()))
