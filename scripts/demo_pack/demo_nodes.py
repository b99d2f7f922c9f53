"""Nodes that only the demo's server loads: replacements for a text encoder and a VAE, and a stopwatch."""

import time
from typing import Any

import latent_preview
import numpy as np
import torch
from comfy_api.latest import ComfyExtension, io

from . import codec
from .drawings import SUBJECTS

CATEGORY = "quantization/demo"
# The config keys under which ComfyUI's model families give the width of their text input.
TEXT_WIDTH_SETTINGS = ("context_in_dim", "text_dim", "joint_attention_dim", "cap_feat_dim")
_STARTED = "quant_core_demo_started"


class Prompt(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreDemoPrompt",
            display_name="Demo Prompt",
            category=CATEGORY,
            description="One conditioning for each subject. Only the demo's own model knows what they mean.",
            inputs=[
                io.Model.Input("model"),
                io.String.Input("subjects", default=", ".join(SUBJECTS), tooltip="Names, separated by commas."),
            ],
            outputs=[io.Conditioning.Output(), io.Int.Output(display_name="count")],
        )

    @classmethod
    def execute(cls, model: Any, subjects: str) -> io.NodeOutput:
        known = list(SUBJECTS)
        names = [name.strip().lower() for name in subjects.split(",") if name.strip()] or known
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"The demo model cannot draw {unknown[0]!r}. Its subjects are {', '.join(known)}.")
        config = model.model.model_config.unet_config
        text_width = next((config[name] for name in TEXT_WIDTH_SETTINGS if config.get(name)), None)
        if text_width is None:
            family = type(model.model.model_config).__name__
            raise ValueError(f"The demo has no built-in prompt for a {family} model. Give --clip and --clip-type.")
        text, pooled = codec.embed([known.index(name) for name in names], text_width, config.get("vec_in_dim") or 1)
        return io.NodeOutput([[text, {"pooled_output": pooled}]], len(names))


class Decode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreDemoDecode",
            display_name="Demo Decode",
            category=CATEGORY,
            description="Turns a latent into pictures without a VAE.",
            inputs=[
                io.Model.Input("model"),
                io.Latent.Input("samples"),
                io.Combo.Input(
                    "decoder",
                    options=["demo", "preview"],
                    tooltip="demo: the demo model's own latent. preview: ComfyUI's rough preview, for any model.",
                ),
            ],
            outputs=[io.Image.Output()],
        )

    @classmethod
    def execute(cls, model: Any, samples: dict[str, Any], decoder: str) -> io.NodeOutput:
        latent_format = model.get_model_object("latent_format")
        # KSampler rescales its result for the family's VAE; both decoders want it as the model made it.
        latent = latent_format.process_in(samples["samples"].float())
        if decoder == "demo":
            return io.NodeOutput(codec.decode(latent))
        if latent_format.latent_rgb_factors is None:
            raise ValueError("ComfyUI has no preview for this model's latent. Give --vae.")
        previewer = latent_preview.Latent2RGBPreviewer(
            latent_format.latent_rgb_factors,
            latent_format.latent_rgb_factors_bias,
            latent_format.latent_rgb_factors_reshape,
        )
        pictures = np.stack([np.array(previewer.decode_latent_to_preview(one)) for one in latent.split(1)])
        return io.NodeOutput(torch.from_numpy(pictures) / 255)


class StartClock(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreDemoStartClock",
            display_name="Demo Start Clock",
            category=CATEGORY,
            description="Takes all of KSampler's inputs, so that it is the last node to run before KSampler.",
            inputs=[
                io.Model.Input("model"),
                io.Conditioning.Input("positive"),
                io.Conditioning.Input("negative"),
                io.Latent.Input("latent_image"),
                io.Int.Input("run", default=0, tooltip="A new number keeps KSampler's result from being reused."),
            ],
            outputs=[io.Latent.Output()],
        )

    @classmethod
    def execute(cls, latent_image: dict[str, Any], **_: Any) -> io.NodeOutput:
        # KSampler copies the entries that it does not know to its result.
        return io.NodeOutput({**latent_image, _STARTED: time.perf_counter()})


class StopClock(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreDemoStopClock",
            display_name="Demo Stop Clock",
            category=CATEGORY,
            description="Reports the seconds since Demo Start Clock, and the model's size as ComfyUI counts it.",
            inputs=[io.Model.Input("model"), io.Latent.Input("samples")],
            outputs=[io.Latent.Output()],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, model: Any, samples: dict[str, Any]) -> io.NodeOutput:
        seconds = time.perf_counter() - samples[_STARTED]
        if not samples["samples"].isfinite().all():
            raise ValueError("Sampling gave NaN or infinite values, so there is no picture to compare.")
        return io.NodeOutput(samples, ui={"seconds": [seconds], "model_bytes": [model.model_size()]})


class DemoExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [Prompt, Decode, StartClock, StopClock]
