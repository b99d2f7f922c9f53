"""What a node sends to its report panel, which `web/report.js` draws.

The panel shows `text` and offers `files` for download, whichever of the pack's nodes sends them. With
`quant_core_report` it also draws the figures and the map.
"""

import json
import math
from typing import Any

from comfy_api.latest import io

from quant_core.calibration import Calibration
from quant_core.comparison import Comparison
from quant_core.pipeline.report import Report, Row, format_size

from ..host.files.store import Kept
from ..host.jobs.auto.summary import Summary
from .layer_map import layer_map, layer_rules


def _tile(title: str, value: str, detail: str, meaning: str) -> dict[str, str]:
    return {"title": title, "value": value, "detail": detail, "meaning": meaning}


def _tiles(report: Report) -> list[dict[str, str]]:
    before = report.size_before
    share = f"{report.size / before:.0%} of {format_size(before)}" if before else "in memory"
    bits = report.packed_bits()
    tiles = [
        _tile(
            "Size",
            format_size(report.size),
            share,
            "The memory that the weights take, scales included, against what the input takes there.",
        ),
        _tile(
            "Bits per weight",
            f"{bits or report.bits():.2f}",
            f"{report.bits():.2f} overall",
            "In the quantized layers, and over the whole model. Most float models have 16.",
        ),
    ]
    if errors := report.errors():
        meaning = "How far rounding moved the weights, on average. About 1% is usual at 8 bits, and 9% at 4 bits."
        tiles.append(_tile("Weight error", f"{errors[0]:.2%}", f"{errors[1]:.2%} at worst", meaning))
    if report.stock is not None:
        value, detail = ("Opens it", "once saved") if report.stock else ("No", "needs this pack")
        tiles.append(_tile("Stock ComfyUI", value, detail, "Whether the saved file opens without Quant Core."))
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
        "warnings": report.warnings,
        "layers": list(map(_layer, report.rows, layer_rules(names))),
        **layer_map(names),
    }


def report_ui(report: Report) -> dict[str, list[str]]:
    return _ui(str(report), _drawn(report))


def comparison_ui(comparison: Comparison) -> dict[str, list[str]]:
    before, after, psnr = comparison.reference, comparison.model, comparison.psnr
    share = f"{after.size / before.size:.0%} of {format_size(before.size)}"
    seconds, against = f"{after.seconds_per_step:.3g} s", f"against {before.seconds_per_step:.3g} s"
    likeness = (f"{psnr:.1f} dB", "higher is closer") if math.isfinite(psnr) else ("Infinite", "the same picture")
    tiles = [
        _tile("Size", format_size(after.size), share, "The memory that the weights take, against the reference."),
        _tile("Time per step", seconds, against, "The model's against the reference's, without loading."),
        _tile("PSNR", *likeness, "How alike the two pictures are. 6 dB more is half the difference."),
    ]
    return _ui(str(comparison), {"tiles": tiles})


def _ui(text: str, drawn: dict[str, Any]) -> dict[str, list[str]]:
    # As a string, because ComfyUI's queue counts every dictionary in a node's output as a file that it made.
    return {"text": [text], "quant_core_report": [json.dumps(drawn)]}


def with_report(value: Any, report: Report) -> io.NodeOutput:
    """The outputs of a node that gives one value, such as a MODEL or a CLIP, and a report."""
    return io.NodeOutput(value, str(report), ui=report_ui(report))


def with_summary(value: Any, summary: Summary) -> io.NodeOutput:
    """A measured error of the output takes the place of the weights', which misleads."""
    drawn: dict[str, Any] = _drawn(summary.report) | {"headline": [*summary.lines, *summary.report.headlines()]}
    if summary.error is not None:
        meaning = "How far the output is from the input model's, on a prompt that the calibration did not see."
        measured = _tile("Output error", f"{summary.error:.1%}", "measured", meaning)
        drawn["tiles"] = [measured if tile["title"] == "Weight error" else tile for tile in drawn["tiles"]]
    return io.NodeOutput(value, str(summary), ui=_ui(str(summary), drawn))


def with_calibration(kept: Kept[Calibration]) -> io.NodeOutput:
    lines = [str(kept.value), *kept.facts, *(f"Warning: {warning}" for warning in kept.warnings)]
    return io.NodeOutput(kept.value, ui={"text": ["\n".join(lines)]})
