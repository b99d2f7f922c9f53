"""The first lines of Auto Quantize's report."""

import math
from dataclasses import dataclass
from typing import Any

from quant_core.backends import PackedBackend
from quant_core.errors import format_size
from quant_core.pipeline.report import Report, Row
from quant_core.planning.guidance import Speed, guidance
from quant_core.planning.plan import DEFAULT_METHOD
from quant_core.registry import QUANT_METHODS, build_backend

from ...runtime.model import component_of
from .estimate import Room


@dataclass(frozen=True)
class Summary:
    lines: list[str]
    report: Report
    error: float | None

    def __str__(self) -> str:
        return "\n".join([*self.lines, str(self.report)])


def _is_fast(row: Row, method: str, patcher: Any) -> bool:
    backend = build_backend(method, {})
    loses_kernel = isinstance(backend, PackedBackend) and backend.config.drawback(row.shape[1])
    return patcher.load_device.type == "cpu" or not loses_kernel


def _kernel(patcher: Any, report: Report, settled: frozenset[str]) -> str:
    if component_of(patcher).float_activations:
        return "no fast kernel, as ComfyUI runs text encoders in float"
    methods = {row.name: DEFAULT_METHOD if row.name in settled else row.method for row in report.packed}
    known = {method for method in methods.values() if method in QUANT_METHODS}
    fast = {method for method in known if guidance(method, patcher.load_device).state is Speed.FAST}
    rows = [row for row in report.packed if methods[row.name] in fast and _is_fast(row, methods[row.name], patcher)]
    if not rows:
        return "no fast kernel here"
    share = sum(math.prod(row.shape) for row in rows) / sum(math.prod(row.shape) for row in report.packed)
    return "fast kernel" if len(rows) == len(report.packed) else f"fast kernel for {math.floor(100 * share)}% of it"


def headline(patcher: Any, report: Report, room: Room, settled: frozenset[str]) -> str:
    """`settled` are the layers that came as int8 and stayed so."""
    spare = room.weights - report.size
    if room.is_card:
        place = "left on the card" if spare >= 0 else "will stream from RAM, with no room left on the card"
    else:
        place = "left in RAM" if spare >= 0 else "will be read from the disk, with no room left in RAM"
    stock = {True: "stock ComfyUI opens the saved file", False: "stock ComfyUI does not open the saved file"}
    facts = (f"{format_size(abs(spare))} {place}", _kernel(patcher, report, settled), stock[bool(report.stock)])
    return f"{format_size(report.size)} at {report.packed_bits() or report.bits():.1f} bits; {'; '.join(facts)}."
