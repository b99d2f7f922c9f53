"""Time several contenders side by side."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

_MAX_REPEATED_SECONDS = 10
"""A job that takes longer than this is timed only once."""
_clock: Callable[[], float] = time.perf_counter
_typical: Callable[[list[float]], float] = statistics.median


def allow_for_other_work() -> None:
    """From now on, use one thread, count only its CPU time, and give the least of the rounds, not their median."""
    global _clock, _typical
    torch.set_num_threads(1)
    _clock, _typical = time.thread_time, min


def medians(contenders: Mapping[str, Callable[[], object]], device: torch.device, rounds: int) -> dict[str, float]:
    """Return each contender's median seconds.

    They take turns, so that a change in the machine's load affects all alike.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    with torch.inference_mode():
        for _ in range(rounds + 1):
            for name, work in contenders.items():
                if times[name] and times[name][0] > _MAX_REPEATED_SECONDS:
                    continue
                _wait(device)
                start = _clock()
                work()
                _wait(device)
                times[name].append(_clock() - start)
    return {name: _typical(values[1:] or values) for name, values in times.items()}  # Round one warms up.


def _wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)
