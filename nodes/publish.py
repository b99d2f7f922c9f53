"""The Publish Quantized Set node, which writes files of several sizes and a model card into one folder."""

import math
from typing import Any

from comfy_api.latest import io

from .host.jobs.auto.runners import DiffusionRunner
from .host.jobs.publish.flow import DEFAULT_SIZES, Publication, parse_sizes, publish
from .ui import inputs


class Publish(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCorePublish",
            display_name="Publish Quantized Set",
            search_aliases=["hugging face", "model card", "export quantized", "share model", "release"],
            category=inputs.CATEGORY,
            description="Calibrates once, and writes a folder with files of several sizes and a model card. "
            "It uploads nothing.",
            inputs=[
                io.Model.Input("model", tooltip="A float or 8-bit model. Its LoRAs are merged into the files."),
                io.Clip.Input("clip", tooltip="The model's text encoder, to calibrate and measure with."),
                io.String.Input(
                    "name",
                    default="my-model",
                    tooltip="The title of the model card. It also names the folder and the files.",
                ),
                io.Vae.Input("vae", optional=True, tooltip="Connect it to add sample pictures to the model card."),
                io.Conditioning.Input(
                    "positive",
                    optional=True,
                    tooltip="Conditioning to calibrate on. Edit and image-to-video models need it.",
                ),
                inputs.calibration_negative_input(),
                io.Latent.Input(
                    "latent_image", optional=True, tooltip="Sets the picture size to calibrate and sample at."
                ),
                io.Sigmas.Input("sigmas", optional=True, tooltip="The noise schedule to calibrate and sample on."),
                inputs.given_calibration_input(),
                inputs.effort_input(),
                io.String.Input(
                    "sizes",
                    default=DEFAULT_SIZES,
                    optional=True,
                    tooltip="The files to make, in bits per weight from 4.5 to 8, separated by commas.",
                ),
                io.String.Input(
                    "base_model",
                    default="",
                    optional=True,
                    tooltip="The original model's repository on Hugging Face, as owner/name. Its page will list yours.",
                ),
                io.String.Input(
                    "license",
                    default="",
                    optional=True,
                    tooltip="Such as apache-2.0. If it is empty, the licence in the original model's file is used.",
                ),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        clip: Any,
        name: str,
        vae: Any = None,
        calibration: Any = None,
        sizes: str = DEFAULT_SIZES,
        base_model: str = "",
        license: str = "",
        **sampling: Any,
    ) -> io.NodeOutput:
        runner = DiffusionRunner(model, clip, **sampling)
        publication = Publication(runner, name, parse_sizes(sizes), base_model, license, vae, calibration)
        return io.NodeOutput(ui=publish(publication).ui())

    @classmethod
    def fingerprint_inputs(cls, **given: Any) -> float:
        """NaN makes ComfyUI run the node every time, because files may be missing from the folder."""
        return math.nan
