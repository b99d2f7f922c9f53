"""Builds pieces of workflows, in the form that `driver.build` takes: columns of nodes, each as in an API prompt."""

import re
from typing import Any

Node = dict[str, Any]
Column = dict[str, Node]

PANEL_WIDTH = 480
# The files and the sampler of ComfyUI's own Z-Image Turbo blueprint.
MODEL, ENCODER, VAE = "z_image_turbo_bf16.safetensors", "qwen_3_4b.safetensors", "ae.safetensors"
GGUF = "z_image_turbo-Q4_K_M.gguf"
SAMPLER = {"seed": 1, "steps": 8, "cfg": 1.0, "sampler_name": "res_multistep", "scheduler": "simple"}
SCENE = {"positive": ["positive", 0], "negative": ["negative", 0], "latent_image": ["latent", 0]}
PROMPT = "A red lighthouse on a rocky coast at sunset, photograph"


def node(class_type: str, size: tuple[int, int] = (320, 0), title: str | None = None, /, **inputs: Any) -> Node:
    return {"class_type": class_type, "title": title, "inputs": inputs, "width": size[0], "height": size[1]}


def ours(name: str, size: tuple[int, int] = (PANEL_WIDTH, 0), /, **inputs: Any) -> Node:
    """One of the pack's nodes, as wide as its report. The report makes it taller, so put it last in its column."""
    return node(f"QuantCore{name}", size, **inputs)


def note(text: str) -> Column:
    """A column with a note. The interface shows every line break, so those inside a paragraph are removed."""
    text = re.sub(r"(?<=\S)\n(?![\n-]|\d\.)", " ", text)
    return {"note": node("MarkdownNote", (340, 520), "Read me", text=text)}


def load_model() -> Node:
    return node("UNETLoader", unet_name=MODEL)


def load_encoder() -> Node:
    return node("CLIPLoader", clip_name=ENCODER, type="lumina2")


def load_vae() -> Node:
    return node("VAELoader", (280, 0), vae_name=VAE)


def loaders() -> Column:
    return {"clip": load_encoder(), "model": load_model()}


def text(words: str, clip: list[Any] | None = None, title: str | None = None) -> Node:
    return node("CLIPTextEncode", (320, 100), title, clip=clip or ["clip", 0], text=words)


def prompt() -> Column:
    return {
        "positive": text(PROMPT, title="Prompt"),
        "negative": text("", title="Negative prompt"),
        "latent": node("EmptySD3LatentImage", width=1024, height=1024),
    }


def calibration_prompt() -> Column:
    words = "A woman in a yellow coat crosses a busy street in the rain, past a shop with a sign that reads Fresh Bread"
    return {"example": text(words, title="Prompt for calibrating")}


def calibrate() -> Node:
    return ours("Calibrate", model=["model", 0], **SCENE | {"positive": ["example", 0]}, **SAMPLER)


def generate(model: str) -> list[Column]:
    sampler = node("KSampler", (280, 0), model=[model, 0], **SCENE, **SAMPLER, control_after_generate="fixed")
    return [
        {"sampler": sampler, "vae": load_vae()},
        {"decode": node("VAEDecode", (160, 0), samples=["sampler", 0], vae=["vae", 0])},
        {"picture": node("SaveImage", (400, 440), images=["decode", 0], filename_prefix="quant_core")},
    ]
