"""Helpers for CLIP objects: the encoders inside one, their files, and how ComfyUI tells encoders apart."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import comfy.model_management
import comfy.sd
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from quant_core.errors import QuantError

_PROMPTS_AT_ONCE = 16


def encoders_of(model: nn.Module) -> dict[str, Any]:
    """The encoders in a CLIP's model, by name. The state dict of each one's `transformer` is what one file holds."""
    return {
        name: module
        for name, module in model.named_modules()
        if "transformer" in module._modules and hasattr(module, "encode_token_weights")
    }


def with_patcher(clip: Any, patcher: Any) -> Any:
    new = clip.clone()
    new.patcher, new.cond_stage_model = patcher, patcher.model
    return new


def pooled_outputs(clip: Any, texts: Sequence[str]) -> Tensor | None:
    """CLIP-L's pooled output for each text, without running the far larger encoder beside it. None without CLIP-L."""
    encoder, device = encoders_of(clip.cond_stage_model).get("clip_l"), clip.patcher.load_device
    if encoder is None:
        return None
    rows = [[token for token, *_ in clip.tokenize(text)["l"][0]] for text in texts]
    clip.load_model(clip.tokenize(texts[0]))
    encoder.reset_clip_options()
    encoder.set_clip_options({"execution_device": device})
    pooled = []
    for start in range(0, len(rows), _PROMPTS_AT_ONCE):
        comfy.model_management.throw_exception_if_processing_interrupted()
        with comfy.model_management.cuda_device_context(device):
            pooled.append(encoder.encode(rows[start : start + _PROMPTS_AT_ONCE])[1].cpu())
    return torch.cat(pooled)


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
    """Map each of an encoder's keys to its key in a file. ComfyUI knows some Qwen models only by published names."""
    published = {"model.lm_head.": "lm_head.", "model.": "model.language_model.", "visual.": "model.visual."}
    renamed = {}
    for key in tensors:
        old = next((old for old in published if key.startswith(old)), "")
        renamed[key] = published.get(old, "") + key.removeprefix(old)
    if not kind_of(tensors).startswith("QWEN3VL") and kind_of({renamed[key]: value for key, value in tensors.items()}):
        return renamed
    return {key: key for key in tensors}


@contextmanager
def _without_building() -> Iterator[None]:
    """Make ComfyUI's loader return the encoder class that it has chosen, instead of building it."""

    def chosen(target: Any, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        return target, arguments

    real, level = comfy.sd.CLIP, logging.root.manager.disable
    comfy.sd.CLIP = chosen
    logging.disable(logging.WARNING)  # The user did not ask for this load, so hide its warnings.
    try:
        yield
    finally:
        comfy.sd.CLIP = real
        logging.disable(level)


def _quantized_layers(target: Any, arguments: Mapping[str, Any]) -> int:
    options = {"dtype": torch.bfloat16, "device": torch.device("meta"), "model_options": arguments["model_options"]}
    model = target.clip(**target.params | options)
    for module in model.modules():
        module.can_assign_sd = True
    model.load_sd(arguments["state_dict"][0])
    return sum(isinstance(weight, QuantizedTensor) for weight in model.parameters())


def reads_markers(stored: Mapping[str, Tensor]) -> bool:
    """Return whether Load CLIP reads every marked layer as quantized. If not, it takes the codes for weights.

    That depends on the encoder, its names and the type, so the loader itself is run, on the meta device.
    """
    wanted, tried = sum(key.endswith(".comfy_quant") for key in stored), set()
    with _without_building():
        for kind in comfy.sd.CLIPType:
            with suppress(Exception):  # Any error here would also stop Load CLIP with this type.
                target, arguments = comfy.sd.load_text_encoder_state_dicts([dict(stored)], clip_type=kind)
                if (name := (target.clip.__module__, target.clip.__qualname__)) not in tried:
                    tried.add(name)
                    if _quantized_layers(target, arguments) == wanted:
                        return True
    return False


def clip_types() -> list[str]:
    return [*(member.name.lower() for member in comfy.sd.CLIPType), "sdxl"]


def clip_type(name: str) -> Any:
    if name == "sdxl":  # ComfyUI tells it from stable_diffusion by the number of files.
        return comfy.sd.CLIPType.STABLE_DIFFUSION
    if name not in clip_types():
        raise QuantError(f"Unknown type {name!r}. The types are: {', '.join(clip_types())}.")
    return comfy.sd.CLIPType[name.upper()]
