"""The Calibrate Text Encoder node, which encodes prompts and records statistics of each layer's inputs."""

from typing import Any

from comfy_api.latest import io

from quant_core.calibration.recorder import MEMORY

from .host.jobs.calibrate import CalibrationRequest
from .ui import inputs
from .ui.panel import with_calibration

EXAMPLES = """\
A close-up photograph of an old fisherman mending a green net, overcast light, shallow depth of field
Three red foxes play in deep snow at the edge of a birch forest while the sun sets behind them
Isometric 3D render of a tiny bakery with a sign that reads "Fresh Bread", pastel colours, soft shadows
An oil painting of a crowded night market in the rain, neon reflected in the puddles, seen from above"""


class CalibrateTextEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreCalibrateTextEncoder",
            display_name="Calibrate Text Encoder",
            search_aliases=["calibrate clip", "calibrate t5", "gptq text encoder"],
            category=inputs.CATEGORY,
            description="Encodes your prompts and records each layer's inputs, so that quantizing gives better quality "
            "at the same size.",
            inputs=[
                io.Clip.Input("clip", tooltip="The float text encoder, with its LoRAs."),
                io.String.Input(
                    "prompts",
                    default=EXAMPLES,
                    multiline=True,
                    tooltip="One prompt per line. A hundred varied ones of your own work much better than these four.",
                ),
                *inputs.calibrate_inputs(),
                inputs.cache_input(),
                inputs.measure_input(),
            ],
            outputs=[inputs.calibration_output()],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls,
        clip: Any,
        prompts: str = EXAMPLES,
        calibration: Any = None,
        statistics_gb: float = MEMORY / 2**30,
        cache: Any = None,
        measure_effect: bool = True,
    ) -> io.NodeOutput:
        request = CalibrationRequest(
            calibration, inputs.gib_to_bytes("statistics_gb", statistics_gb), cache, measure_effect
        )
        return with_calibration(*request.for_text_encoder(clip, inputs.lines_of(prompts)))
