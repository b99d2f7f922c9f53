"""Defines the templates for Wan 2.2 and SDXL. All others use Z-Image Turbo."""

from .graphs import PROMPT, SCENE, Column, Node, node, note, ours, text

WAN_HIGH, WAN_LOW = (f"wan2.2_t2v_{noise}_noise_14B_fp8_scaled.safetensors" for noise in ("high", "low"))
WAN_ENCODER, WAN_VAE = "umt5_xxl_fp8_e4m3fn_scaled.safetensors", "wan_2.1_vae.safetensors"
CHECKPOINT = "sd_xl_base_1.0.safetensors"
_VIDEO = "A red lighthouse on a rocky coast at sunset. Waves break below it as the camera slowly circles to the right"


def _wan_sampler(model: str, part: int, latent: str) -> Node:
    links = {**SCENE, "model": [model, 0], "sampler": ["euler", 0], "sigmas": ["split", part]}
    settings = {"add_noise": not part, "noise_seed": 1, "control_after_generate": "fixed", "cfg": 3.5}
    return node("SamplerCustom", **links | {"latent_image": [latent, 0]}, **settings)


WAN: list[Column] = [
    note(
        """## Wan 2.2's two models on a small card

Press **Run**. Each Auto Quantize node gets the part of the schedule that its model samples, and calibrates on that.
Only one of the two models is in VRAM at a time.

The nodes plan for 81 frames at 480p. A larger video needs more VRAM for sampling, so give each node a smaller
**size_gb**.

For image to video, also connect **positive** from a WanImageToVideo node of its own, with a fixed picture.

**Files.** They are in [Comfy-Org's Wan 2.2](https://huggingface.co/Comfy-Org/Wan_2.2_ComfyUI_Repackaged)."""
    ),
    {
        "high": node("UNETLoader", unet_name=WAN_HIGH),
        "low": node("UNETLoader", unet_name=WAN_LOW),
        "clip": node("CLIPLoader", clip_name=WAN_ENCODER, type="wan"),
    },
    {f"{name} shifted": node("ModelSamplingSD3", (220, 0), model=[name, 0], shift=8) for name in ("high", "low")},
    {"schedule": node("BasicScheduler", (220, 0), model=["high shifted", 0], scheduler="simple", steps=20)},
    {"split": node("SplitSigmas", (220, 0), sigmas=["schedule", 0], step=10)},
    {"first": ours("AutoQuantize", model=["high shifted", 0], clip=["clip", 0], sigmas=["split", 0])},
    {
        "positive": text(_VIDEO),
        "negative": text("overexposed, static, blurry, subtitles, worst quality"),
        "latent": node("EmptyHunyuanLatentVideo", width=832, height=480, length=81),
        "euler": node("KSamplerSelect", sampler_name="euler"),
        "second": ours("AutoQuantize", model=["low shifted", 0], clip=["clip", 0], sigmas=["split", 1]),
    },
    {"begun": _wan_sampler("first", 0, "latent")},
    {"finished": _wan_sampler("second", 1, "begun"), "vae": node("VAELoader", vae_name=WAN_VAE)},
    {"decode": node("VAEDecode", (160, 0), samples=["finished", 0], vae=["vae", 0])},
    {"video": node("CreateVideo", (220, 0), images=["decode", 0], fps=16)},
    {"saved": node("SaveVideo", (440, 420), video=["video", 0], filename_prefix="video/quant_core")},
]

_SDXL_SAMPLER = {"seed": 1, "control_after_generate": "fixed", "steps": 25, "cfg": 7.0, "sampler_name": "euler"}
SDXL: list[Column] = [
    note(
        """## An all-in-one checkpoint

Choose your SDXL checkpoint, and press **Run**. Auto Quantize takes the model and the text encoders from the one loader.

Only Linear layers are quantized. SDXL's convolutions stay in float, and the report says how much that is."""
    ),
    {"model": node("CheckpointLoaderSimple", ckpt_name=CHECKPOINT)},
    {
        "positive": text(PROMPT, ["model", 1]),
        "negative": text("blurry, watermark", ["model", 1]),
        "latent": node("EmptyLatentImage", width=1024, height=1024),
        "quantize": ours("AutoQuantize", model=["model", 0], clip=["model", 1]),
    },
    {"sampler": node("KSampler", model=["quantize", 0], **SCENE, **_SDXL_SAMPLER)},
    {"decode": node("VAEDecode", (160, 0), samples=["sampler", 0], vae=["model", 2])},
    {"picture": node("SaveImage", (400, 440), images=["decode", 0], filename_prefix="quant_core")},
]
