"""Load Calibration."""

from pathlib import Path

import folder_paths
from comfy_api.latest import io

from quant_core import QuantError, load_calibration

from .ui import inputs

FOLDER = "calibrations"


def _files() -> dict[str, Path]:
    roots = [Path(parent) / FOLDER for parent in (folder_paths.get_output_directory(), folder_paths.models_dir)]
    return {path.relative_to(root).as_posix(): path for root in roots for path in root.rglob("*.safetensors")}


class LoadCalibration(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreLoadCalibration",
            display_name="Load Calibration",
            search_aliases=["load imatrix", "load statistics"],
            category=inputs.CATEGORY,
            description="Opens a saved calibration, so that the float model need not run again.",
            inputs=[
                io.Combo.Input(
                    "calibration_name", sorted(_files()), tooltip=f"A file in models/{FOLDER} or output/{FOLDER}."
                )
            ],
            outputs=[inputs.calibration_output()],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, calibration_name: str) -> io.NodeOutput:
        path = _files().get(calibration_name.replace("\\", "/"))
        if path is None:
            raise QuantError(
                f"{calibration_name} is in neither models/{FOLDER} nor output/{FOLDER}. "
                "Put it there, and refresh the node's list."
            )
        calibration = load_calibration(path)
        return io.NodeOutput(calibration, ui={"text": [str(calibration)]})
