"""Time several contenders side by side."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

_PATIENCE = 10
"""Seconds. Whatever takes longer is timed once."""


def medians(contenders: Mapping[str, Callable[[], object]], device: torch.device, rounds: int) -> dict[str, float]:
    """Median seconds. The contenders take turns, so that a change in the machine's speed hits them alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    with torch.inference_mode():
        for _ in range(rounds + 1):
            for name, work in contenders.items():
                if times[name] and times[name][0] > _PATIENCE:
                    continue
                _wait(device)
                start = time.perf_counter()
                work()
                _wait(device)
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values[1:] or values) for name, values in times.items()}  # Round one warms up.


def _wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)
