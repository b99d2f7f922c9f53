"""Save Calibration."""

from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

from quant_core import paths, save_calibration
from quant_core.report import format_size

from . import inputs, written
from .host.progress import progress
from .host.saving import Saved

DEFAULT_PREFIX = "calibrations/calibration"


class SaveCalibration(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreSaveCalibration",
            display_name="Save Calibration",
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
        folder = Path(folder_paths.get_output_directory())
        with progress(1):
            path = save_calibration(calibration, paths.numbered(paths.resolve_prefix(folder, filename_prefix)))
        written.remember(filename_prefix, [path])
        line = f"Saved {path.relative_to(folder).as_posix()} ({format_size(path.stat().st_size)})."
        return io.NodeOutput(ui=Saved([path], [line]).ui())

    @classmethod
    def fingerprint_inputs(cls, filename_prefix: str = DEFAULT_PREFIX, **others: Any) -> int:
        return written.fingerprint(filename_prefix)
