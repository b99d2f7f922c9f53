"""What is particular to a CLIP object: its encoders, their files, and ComfyUI's way of telling them apart."""

from collections.abc import Mapping
from typing import Any

import comfy.sd
import comfy.sd1_clip
from torch import Tensor, nn

from quant_core.errors import QuantError


def encoders_of(model: nn.Module) -> dict[str, Any]:
    """The encoders in a CLIP's model, by name. The state dict of each one's `transformer` is what one file holds."""
    return {name: module for name, module in model.named_modules() if isinstance(module, comfy.sd1_clip.SDClipModel)}


def with_patcher(clip: Any, patcher: Any) -> Any:
    new = clip.clone()
    new.patcher, new.cond_stage_model = patcher, patcher.model
    return new


def tokenizer_state(clip: Any, encoder: str) -> dict[str, Tensor]:
    """The tokenizer's tensors, which some encoders carry in their file."""
    tokenizer: Any = getattr(clip.tokenizer, encoder, None)
    if not hasattr(tokenizer, "state_dict"):
        tokenizer = clip.tokenizer
    return {key: value for key, value in tokenizer.state_dict().items() if isinstance(value, Tensor)}


def kind_of(tensors: Mapping[str, Tensor]) -> str:
    """ComfyUI's name for the encoder in a file; empty if it knows none."""
    try:
        return getattr(comfy.sd.detect_te_model(tensors), "name", "")
    except KeyError:
        return ""


def file_keys(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """The key in the file for each key of an encoder. ComfyUI knows some Qwen models only by their published names."""
    published = {"model.lm_head.": "lm_head.", "model.": "model.language_model.", "visual.": "model.visual."}
    renamed = {}
    for key in tensors:
        old = next((old for old in published if key.startswith(old)), "")
        renamed[key] = published.get(old, "") + key.removeprefix(old)
    if not kind_of(tensors).startswith("QWEN3VL") and kind_of(
        {renamed[key]: value for key, value in tensors.items()}
    ).startswith(("QWEN35", "QWEN3VL")):
        return renamed
    return {key: key for key in tensors}


def reads_markers(tensors: Mapping[str, Tensor]) -> bool:
    """Whether Load CLIP builds quantized layers for this encoder. For the others it takes the codes for weights."""
    return kind_of(tensors).startswith("T5_XXL") or bool(comfy.sd.llama_detect([tensors]))


def clip_types() -> list[str]:
    return [*(member.name.lower() for member in comfy.sd.CLIPType), "sdxl"]


def clip_type(name: str) -> Any:
    if name == "sdxl":  # ComfyUI tells it from stable_diffusion by the number of files.
        return comfy.sd.CLIPType.STABLE_DIFFUSION
    if name not in clip_types():
        raise QuantError(f"Unknown type {name!r}. The types are: {', '.join(clip_types())}.")
    return comfy.sd.CLIPType[name.upper()]
