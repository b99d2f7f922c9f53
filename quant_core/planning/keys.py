"""What a checkpoint's keys alone tell of its model, for planning where there is no ComfyUI to build it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ..layouts.float8 import FP8
from ..tensor import is_packed, unwrap
from .plan import Layer
from .presets import GENERIC, PRESETS, TEXT_ENCODER, TOKEN_TABLES, Preset

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "net.")
_MARKS = {
    "Flux.2": r"double_stream_modulation_img\.lin\.",
    "Chroma": r"distilled_guidance_layer\.",
    "HunyuanVideo": r"txt_in\.individual_token_refiner\.",
    "Flux.1": r"double_blocks\.0\.img_attn\.",
    "Qwen-Image": r"transformer_blocks\.0\.img_mod\.",
    "Wan 2.x": r"head\.modulation",
    "Z-Image and Lumina 2": r"cap_embedder\.1\.",
    "SD3.5": r"joint_blocks\.0\.",
    "LTX": r"patchify_proj\.",
    "SDXL": r"label_emb\.0\.0\.",
    "HiDream": r"caption_projection\.0\.linear\.",
    "Krea 2": r"txtfusion\.projector\.",
    "MiniMax H3": r"video_patch_proj\.",
    "Anima": r"llm_adapter\.blocks\.",
}
"""The beginning of a key that each family has, and none of those after it."""
_ENCODER = r"encoder\.block\.0\.layer\.|text_model\.encoder\.|(model\.)?(language_model\.)?embed_tokens\."
_DIFFUSERS = (
    r"(transformer\.)?((single|joint)_transformer_blocks\.|noise_refiner\.0\.attention\.to_k\.|pos_embed\.proj\.|"
    r"down_blocks\.)"
)
"""ComfyUI renames or joins the layers of these, and leaves their scales behind."""
_TABLE = re.compile(r"(\w+_)?(emb|embed|embeddings?)|wte|wpe|relative_attention_bias|embed_positions")


@dataclass(frozen=True)
class Outline:
    prefix: str
    """In front of the model's keys. Other keys, such as an all-in-one checkpoint's VAE, are not the model's."""
    preset: Preset
    layers: list[Layer]
    in_diffusers_names: bool


def _layer(name: str, tensors: Mapping[str, Tensor], preset: Preset, first_context: str) -> Layer:
    weight, last = tensors[f"{name}.weight"], name.rpartition(".")[2]
    is_table = preset is TEXT_ENCODER and last in TOKEN_TABLES
    other_table = not is_table and (last in TOKEN_TABLES or _TABLE.fullmatch(last)) and f"{name}.bias" not in tensors
    shape, obstacle = (weight.shape[0], weight.shape[1]), "named like a look-up table" if other_table else ""
    return Layer(
        name,
        shape,
        is_table,
        is_fp8=unwrap(weight).layout == FP8 if is_packed(weight) else weight.dtype.itemsize == 1,
        is_quantized=isinstance(weight, QuantizedTensor),
        obstacle=obstacle if weight.dtype.is_floating_point else "it holds whole numbers",
        # Any layer outside the blocks may be one by which ComfyUI recognises a model that it knows.
        width_is_read=preset in PRESETS and (name == first_context or bool(preset.protects(name, (1 << 30, 1 << 30)))),
    )


def outline(tensors: Mapping[str, Tensor]) -> Outline:
    prefix = next((prefix for prefix in _PREFIXES if any(key.startswith(prefix) for key in tensors)), "")
    if prefix == "net." and not all(key.startswith(prefix) for key in tensors):
        prefix = ""
    inside = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}

    def has(pattern: str) -> bool:
        return any(map(re.compile(pattern).match, inside))

    family = next((name for name, mark in _MARKS.items() if has(mark)), "")
    preset = next((p for p in PRESETS if p.name == family), TEXT_ENCODER if has(_ENCODER) else GENERIC)
    names = [
        key.removesuffix(".weight") for key, value in inside.items() if key.endswith(".weight") and value.ndim == 2
    ]
    names.sort(key=lambda name: [part.zfill(12) if part.isdigit() else part for part in name.split(".")])
    first_context = next((name for name in names if name.endswith("attn2.to_k")), "") * (family in ("LTX", "SDXL"))
    layers = [_layer(name, inside, preset, first_context) for name in names]
    return Outline(prefix, preset, layers, has(_DIFFUSERS))
