"""The Compare Models node, which samples two models from the same seeds and measures how they differ."""

import json
from typing import Any

from comfy_api.latest import io

from .host.jobs.compare import compare
from .host.jobs.sampling import Sampling
from .ui import inputs
from .ui.comparison_panel import comparison_ui


class CompareModels(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreCompareModels",
            display_name="Compare Models",
            search_aliases=["psnr", "side by side", "quality loss", "before and after"],
            category=inputs.CATEGORY,
            description="Samples two models from the same seed, and compares their pictures, size and speed.",
            inputs=[
                io.Model.Input("reference", tooltip="The model to compare against, usually the original."),
                io.Model.Input("model", tooltip="A quantized version of the same model."),
                *inputs.sampler_inputs(),
                io.Vae.Input(
                    "vae",
                    optional=True,
                    tooltip="Decodes the pictures. Without it, they are rough previews of the latent.",
                ),
                inputs.sigmas_input(),
                io.Int.Input(
                    "seeds",
                    default=1,
                    min=1,
                    max=16,
                    optional=True,
                    tooltip="How many seeds to sample, counting up from seed. One picture can mislead.",
                ),
            ],
            outputs=[
                io.String.Output("report", tooltip="Size, speed, error by noise level, the worst layers and PSNR."),
                io.Image.Output(tooltip="The reference's picture, the model's, and their difference, side by side."),
                io.String.Output("figures", tooltip="The report's figures, as JSON."),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, reference: Any, model: Any, vae: Any = None, seeds: int = 1, **sampling: Any) -> io.NodeOutput:
        comparison = compare(reference, model, Sampling(**sampling), vae, seeds)
        figures = json.dumps(comparison.data(), indent=1)
        return io.NodeOutput(str(comparison), comparison.sheet(), figures, ui=comparison_ui(comparison))
