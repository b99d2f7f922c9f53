"""Timings measured on this machine. They are saved in a file, so that a restart chooses the same kernels."""

import contextlib
import functools
import importlib.metadata
import json
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy_kitchen as ck
import torch
from filelock import FileLock

_file: Path | None = None
_unsaved: dict[str, Any] = {}


def keep_in(file: Path | None) -> Path | None:
    """Choose the file for measurements, or None to hold them only in memory. Returns the previous file."""
    global _file
    before, _file = _file, file
    _unsaved.clear()
    _read.cache_clear()
    return before


def is_persistent() -> bool:
    return _file is not None


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return (
        f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"
        if device.type == "cpu"
        else device.type
    )


@functools.cache
def _software(device: torch.device) -> str:
    return (
        f"{device_name(device)}, torch {torch.__version__}, comfy-kitchen {importlib.metadata.version('comfy-kitchen')}"
    )


def _name(device: torch.device, subject: str) -> str:
    backends = "+".join(filter(ck.registry.is_available, ("cuda", "hip", "triton", "eager")))
    return f"{_software(device)} ({backends}): {subject}"


@functools.cache
def _read(file: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))
    return {}


def recall(device: torch.device, subject: str) -> Any:
    saved = {} if _file is None else _read(_file)
    if not (_unsaved or saved):
        return None
    name = _name(device, subject)
    return _unsaved.get(name, saved.get(name))


def remember(device: torch.device, subject: str, value: Any, overwrite: bool = False) -> None:
    """Save a measurement. Without `overwrite`, a value that another process saved first wins.

    If the file cannot be written, the value stays in memory until the process ends.
    """
    if _file is None:
        _unsaved[_name(device, subject)] = value
        return
    try:
        _file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(_file.with_suffix(".lock"), timeout=10):
            known, new = _read.__wrapped__(_file), {_name(device, subject): value}
            _file.with_suffix(".new").write_text(
                json.dumps(known | new if overwrite else new | known, indent=1), "utf-8"
            )
            _file.with_suffix(".new").replace(_file)
        _unsaved.pop(_name(device, subject), None)
        _read.cache_clear()
    except OSError:
        _unsaved[_name(device, subject)] = value


def seconds(jobs: list[Callable[[], object]], device: torch.device, rounds: int = 3) -> list[float]:
    """Return each job's shortest time.

    The jobs take turns, so that a change in the machine's load affects all alike.
    """
    least = [float("inf")] * len(jobs)
    for _ in range(rounds):
        for index, job in enumerate(jobs):
            _wait(device)
            start = time.perf_counter()
            job()
            _wait(device)
            least[index] = min(least[index], time.perf_counter() - start)
    return least


def _wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()
