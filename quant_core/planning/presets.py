"""The layers that stay in float, for each family of models.

The lists follow what published quantization recipes have in common. They are custom, not measurement.
"""

import functools
from dataclasses import dataclass

from .names import Names

_parse = functools.cache(Names.parse)


@dataclass(frozen=True)
class Preset:
    name: str
    keep: str
    """Names as a user would type them."""
    configs: tuple[str, ...] = ()
    """Names of ComfyUI's model configuration classes. A subclass inherits its parent's preset."""
    smallest_side: int = 128
    harmed_by: tuple[str, ...] = ()
    """Methods that are reported to ruin this family's pictures."""

    def protects(self, name: str, shape: tuple[int, int]) -> str | None:
        """Why the layer stays in float, or None."""
        if _parse(self.keep).matches(name):
            return f"sensitive ({self.name} preset)"
        if not any(part.isdigit() or part.removeprefix("block").isdigit() for part in name.split(".")[:-1]):
            return "sensitive (outside the numbered blocks)"
        if min(shape) < self.smallest_side:
            return f"small (a side is below {self.smallest_side})"
        return None


GENERIC = Preset(
    "generic",
    # Embedders, time and guidance layers, heads and final layers, routers and gates, adapters.
    r"re:(.*[._])?(\w*embed\w*|time|timestep|guidance|head|final|router|adapters?)([._].*)?" "\ngate, gates",
    smallest_side=256,
)

TEXT_ENCODER = Preset("text encoder", "lm_head, text_projection, router, visual, vision_model, multi_modal_projector")

_FLUX = "img_in, txt_in, time_in, vector_in, guidance_in, final_layer"
_W4A4 = ("comfy_kitchen_int4_w4a4",)

PRESETS = (
    Preset("Flux.1", _FLUX, ("Flux",)),
    Preset(
        "Flux.2",
        "img_in, txt_in, time_in, guidance_in, final_layer, "
        "double_stream_modulation_img, double_stream_modulation_txt, single_stream_modulation",
        ("Flux2",),
    ),
    Preset("Qwen-Image", "img_in, txt_in, time_text_embed, norm_out, proj_out", ("QwenImage",), harmed_by=_W4A4),
    Preset("Qwen Image 2.1", "img_in, txt_in, time_text_embed, modulation, norm_out, proj_out", ("QwenImage21",)),
    Preset(
        "Wan 2.x",
        "patch_embedding, text_embedding, time_embedding, time_projection, head, img_emb",
        ("WAN21_T2V",),
        harmed_by=_W4A4,
    ),
    Preset("Z-Image and Lumina 2", "x_embedder, t_embedder, cap_embedder, final_layer", ("Lumina2",)),
    Preset("SD3.5", "x_embedder, t_embedder, y_embedder, context_embedder, final_layer", ("SD3",)),
    Preset("HunyuanVideo", _FLUX, ("HunyuanVideo",), harmed_by=_W4A4),
    Preset(
        "LTX",
        "*adaln_single, *patchify_proj, *proj_out, *caption_projection, *_embeddings_connector",
        ("LTXV",),
    ),
    Preset("Chroma", "distilled_guidance_layer, img_in, txt_in, final_layer", ("Chroma",)),
    Preset("SDXL", "time_embed, label_emb", ("SDXL", "SDXLRefiner")),
    Preset("HiDream", "p_embedder, t_embedder, x_embedder, caption_projection, final_layer, ff_i.gate", ("HiDream",)),
    Preset("Krea 2", "first, last, tmlp, tproj, txtmlp, txtfusion", ("Krea2",)),
    Preset(
        "MiniMax H3",
        "video_patch_proj, audio_patch_proj, condition_proj, time_embedder, token_refiner, final_layer",
        ("MiniMaxH3",),
    ),
    Preset("Anima", "x_embedder, t_embedder, final_layer, llm_adapter", ("Anima",)),
)


def preset_for(config_classes: list[str]) -> Preset:
    """The preset for a configuration class, given as its name and those of its ancestors."""
    return next((preset for name in config_classes for preset in PRESETS if name in preset.configs), GENERIC)


def preset_named(name: str) -> Preset | None:
    return next((preset for preset in (*PRESETS, GENERIC, TEXT_ENCODER) if preset.name == name), None)
