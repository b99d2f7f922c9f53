"""What a node sends to its report panel, which `web/report.js` draws.

The panel shows `text` and offers `files` for download, whichever of the pack's nodes sends them. With
`quant_core_report` it also draws the figures and the map.
"""

import json
import math
from dataclasses import asdict
from typing import Any

from comfy_api.latest import io

from quant_core.calibration import Calibration
from quant_core.errors import format_size
from quant_core.pipeline.report import Report, Row
from quant_core.pipeline.run_details import Storage
from quant_core.pipeline.wording import storage_facts, storage_warnings

from .layer_map import layer_map, layer_rules


def tile(title: str, value: str, detail: str, meaning: str) -> dict[str, str]:
    return {"title": title, "value": value, "detail": detail, "meaning": meaning}


def _tiles(report: Report) -> list[dict[str, str]]:
    before = report.size_before
    share = f"{report.size / before:.0%} of {format_size(before)}" if before else "in memory"
    bits = report.packed_bits()
    tiles = [
        tile(
            "Size",
            format_size(report.size),
            share,
            "The memory that the weights take, scales included, against what the input takes there.",
        ),
        tile(
            "Bits per weight",
            f"{bits or report.bits():.2f}",
            f"{report.bits():.2f} overall",
            "In the quantized layers, and over the whole model. Most float models have 16.",
        ),
    ]
    if report.auto and report.auto.error:  # It takes the place of the weights' error, which would mislead.
        meaning = "How far the output is from the input model's, on a prompt that the calibration did not see."
        tiles.append(tile("Output error", f"{report.auto.error.value:.1%}", "measured", meaning))
    elif errors := report.errors():
        meaning = "How far rounding moved the weights, on average. About 1% is usual at 8 bits, and 9% at 4 bits."
        tiles.append(tile("Weight error", f"{errors[0]:.2%}", f"{errors[1]:.2%} at worst", meaning))
    if report.stock is not None:
        value, detail = ("Opens it", "once saved") if report.stock else ("No", "needs this pack")
        tiles.append(tile("Stock ComfyUI", value, detail, "Whether the saved file opens without Quant Core."))
    return tiles


def _layer(row: Row, rule: str) -> dict[str, Any]:
    return {
        "name": row.name,
        "rule": rule,
        "method": row.method,
        "error": row.error if row.error is not None and math.isfinite(row.error) else None,
        "size": f"{row.shape[0]} x {row.shape[1]}, {format_size(row.size)}",
        "outcome": row.outcome(),
        "note": row.note,
    }


def _drawn(report: Report) -> dict[str, Any]:
    names = [row.name for row in report.rows]
    return {
        "tiles": _tiles(report),
        "headline": report.headlines(),
        "facts": report.notes(),
        "warnings": report.all_warnings(),
        "figures": {"size": report.size, "bits": report.packed_bits() or report.bits(), "stock": report.stock},
        "storage": asdict(report.storage),
        "auto": report.auto and asdict(report.auto),
        "layers": list(map(_layer, report.rows, layer_rules(names))),
        **layer_map(names),
    }


def report_ui(report: Report) -> dict[str, list[str]]:
    return panel_ui(str(report), _drawn(report))


def panel_ui(text: str, drawn: dict[str, Any]) -> dict[str, list[str]]:
    # As a string, because ComfyUI's queue counts every dictionary in a node's output as a file that it made.
    return {"text": [text], "quant_core_report": [json.dumps(drawn)]}


def with_report(value: Any, report: Report, *others: Any) -> io.NodeOutput:
    """The outputs of a node that gives a MODEL or a CLIP, then a report, and then any others."""
    return io.NodeOutput(value, str(report), *others, ui=report_ui(report))


def with_calibration(calibration: Calibration, storage: Storage) -> io.NodeOutput:
    lines = [str(calibration), *storage_facts(storage), *(f"Warning: {text}" for text in storage_warnings(storage))]
    return io.NodeOutput(calibration, ui={"text": ["\n".join(lines)]})
