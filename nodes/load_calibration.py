"""The Load Calibration node, which opens a saved calibration."""

from comfy_api.latest import io

from quant_core import load_calibration

from .host.files.model_files import fingerprint, model_names, model_path
from .host.files.outputs import OutputKind
from .ui import inputs

FOLDER = OutputKind.CALIBRATION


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
                    "calibration_name",
                    model_names(FOLDER),
                    tooltip=f"A file in models/{FOLDER}, or one that Save Calibration wrote.",
                )
            ],
            outputs=[inputs.calibration_output()],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, calibration_name: str) -> io.NodeOutput:
        calibration = load_calibration(model_path(FOLDER, calibration_name))
        return io.NodeOutput(calibration, ui={"text": [str(calibration)]})

    @classmethod
    def fingerprint_inputs(cls, calibration_name: str | None = None, **others: object) -> str:
        return fingerprint(FOLDER, calibration_name)
