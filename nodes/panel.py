"""What a node sends to its report panel."""

from typing import Any

from comfy_api.latest import io

from quant_core.report import Report


def with_report(value: Any, report: Report) -> io.NodeOutput:
    """The outputs of a node that gives a MODEL or a CLIP, and a report."""
    return io.NodeOutput(value, str(report), ui={"text": [str(report)]})
