"""Save Calibration."""

from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

from quant_core import save_calibration
from quant_core.errors import format_size

from .host.files.model_files import new_names, whereabouts
from .host.files.outputs import Kind
from .host.files.saving import Saved
from .host.progress import announce, progress
from .ui import inputs, written

DEFAULT_PREFIX = "calibrations/calibration"


def _write(calibration: Any, prefix: str) -> Saved:
    folder = Path(folder_paths.get_output_directory())
    announce("Saving")
    with progress(1):
        path = save_calibration(calibration, new_names(Kind.CALIBRATION, prefix))
    saved = f"Saved {path.relative_to(folder).as_posix()} ({format_size(path.stat().st_size)})."
    return Saved([path], [saved, *whereabouts(Kind.CALIBRATION, path, prefix)])


class SaveCalibration(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreSaveCalibration",
            display_name="Save Calibration",
            search_aliases=["save imatrix", "save statistics"],
            category=inputs.CATEGORY,
            description="Saves a calibration in the output folder, for Load Calibration or the command line.",
            inputs=[
                inputs.Calibration.Input("calibration", tooltip="From Calibrate or Calibrate Text Encoder."),
                inputs.prefix_input(DEFAULT_PREFIX),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, calibration: Any, filename_prefix: str = DEFAULT_PREFIX) -> io.NodeOutput:
        return io.NodeOutput(ui=written.save(_write, calibration, filename_prefix).ui())

    @classmethod
    def fingerprint_inputs(cls, filename_prefix: str | None = DEFAULT_PREFIX, **others: Any) -> list[str]:
        return written.fingerprint(filename_prefix)
