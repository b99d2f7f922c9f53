"""The Calibrate node, which samples a diffusion model and records statistics of each layer's inputs."""

from typing import Any

from comfy_api.latest import io

from quant_core.calibration.recorder import MEMORY

from .host.jobs.calibrate import CalibrationRequest
from .host.jobs.sampling import Sampling
from .ui import inputs
from .ui.panel import with_calibration


class Calibrate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreCalibrate",
            display_name="Calibrate",
            search_aliases=["gptq", "imatrix", "activation statistics", "better 4-bit"],
            category=inputs.CATEGORY,
            description="Samples once and records each layer's inputs, so that quantizing gives better quality at the "
            "same size.",
            inputs=[
                io.Model.Input("model", tooltip="The float model, or an int8 copy of it, with its LoRAs."),
                *inputs.sampler_inputs(),
                *inputs.calibrate_inputs(),
                inputs.cache_input(),
                inputs.sigmas_input(),
                inputs.measure_input(),
            ],
            outputs=[inputs.calibration_output()],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        calibration: Any = None,
        statistics_gb: float = MEMORY / 2**30,
        cache: Any = None,
        measure_effect: bool = True,
        **sampling: Any,
    ) -> io.NodeOutput:
        request = CalibrationRequest(
            calibration, inputs.gib_to_bytes("statistics_gb", statistics_gb), cache, measure_effect
        )
        return with_calibration(*request.for_model(model, Sampling(**sampling)))
