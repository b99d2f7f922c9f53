"""Builds what a node sends to its report panel, which `web/report.js` draws.

The panel shows `text` and offers `files` for download, whichever of the pack's nodes sends them. With
`quant_core_report` it also draws the summary, the details and the map.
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
from quant_core.pipeline.wording import figure_lines, storage_facts, storage_warnings, summary_lines

from .layer_map import layer_map, layer_rules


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
        "summary": list(map(asdict, summary_lines(report))),
        "remarks": report.remarks(),
        "facts": [*report.notes(), *figure_lines(report)],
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
