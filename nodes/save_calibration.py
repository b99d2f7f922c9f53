"""The Save Calibration node, which saves a calibration without anything that reveals the user's prompts."""

from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

from quant_core.calibration import Calibration, save_calibration
from quant_core.calibration.privacy import without_prompts
from quant_core.errors import format_size

from .host.files.model_files import first_copy_of, new_names, whereabouts
from .host.files.outputs import OutputKind
from .host.files.patcher_saving import SaveResult
from .host.progress import announce, progress
from .ui import inputs, written

DEFAULT_PREFIX = "calibrations/calibration"


def _what_was_left_out(calibration: Calibration, shared: Calibration) -> list[str]:
    private = [name for name, record in calibration.layers.items() if record.inputs and not record.is_public]
    if not private:
        return []
    if any(shared.layers[name].tokens is not None for name in private):
        return [f"To keep your prompts out of the file, it was calibrated again on {shared.runs} built-in prompts."]
    return [
        f"To keep your prompts out of the file, it holds coarser statistics, or none, for the {len(private)} layers "
        "that saw them. A calibration that Auto Quantize made on its built-in prompts is saved in full.",
        *(f"Warning: {warning}" for warning in shared.warnings if warning not in calibration.warnings),
    ]


def _write(calibration: Any, prefix: str) -> SaveResult:
    folder, names = Path(folder_paths.get_output_directory()), new_names(OutputKind.CALIBRATION, prefix)
    announce("Saving")
    with progress(1):
        shared = without_prompts(calibration)
        path = first_copy_of(save_calibration(shared, names))
    saved = f"Saved {path.relative_to(folder).as_posix()} ({format_size(path.stat().st_size)})."
    return SaveResult(
        [path], [saved, *_what_was_left_out(calibration, shared), *whereabouts(OutputKind.CALIBRATION, path, prefix)]
    )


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
                inputs.Calibration.Input("calibration", tooltip="From a Calibrate node or an Auto Quantize node."),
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
