"""Publish Quantized Set."""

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
                io.Model.Input("model", tooltip="In float or 8 bits. LoRAs that it has are merged in."),
                io.Clip.Input("clip", tooltip="The model's text encoder, to calibrate and measure with."),
                io.String.Input("name", default="my-model", tooltip="Of the folder, the files and the card."),
                io.Vae.Input("vae", optional=True, tooltip="With it, the card shows each file's pictures."),
                io.Conditioning.Input(
                    "positive", optional=True, tooltip="To calibrate on, for edit and image-to-video models."
                ),
                io.Conditioning.Input("negative", optional=True, tooltip="In place of an empty negative prompt."),
                io.Latent.Input("latent_image", optional=True, tooltip="The size to calibrate and sample at."),
                io.Sigmas.Input("sigmas", optional=True, tooltip="The schedule to calibrate and sample on."),
                inputs.Calibration.Input("calibration", optional=True, tooltip="One to use in place of its own."),
                inputs.effort_input(),
                io.String.Input(
                    "sizes",
                    default=DEFAULT_SIZES,
                    optional=True,
                    tooltip="One file for each of these numbers of bits a weight, from 4.5 to 8.",
                ),
                io.String.Input(
                    "base_model",
                    default="",
                    optional=True,
                    tooltip="The source's repository on Hugging Face, as owner/name. Its page then lists your set.",
                ),
                io.String.Input(
                    "license",
                    default="",
                    optional=True,
                    tooltip="Such as apache-2.0. If it is empty, the card gives the one that the source's file names.",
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
        """NaN makes ComfyUI run the node every time, since only the folder knows what is left to do."""
        return math.nan
