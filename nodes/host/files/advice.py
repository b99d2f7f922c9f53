"""Advice for a user whose file is undamaged but gives ComfyUI no complete model, so a new download cannot help."""

from collections.abc import Collection, Mapping
from pathlib import Path

from torch import Tensor

from quant_core.checkpoints.foreign import mistaken_kind
from quant_core.comfy_format.components import DIFFUSION_MODEL, TEXT_ENCODER
from quant_core.comfy_format.encoder_names import with_encoder_names
from quant_core.comfy_format.identity import identify
from quant_core.comfy_format.other_models import other_kind
from quant_core.errors import some
from quant_core.sources.companions import model_config
from quant_core.sources.llama_cpp import has_llama_cpp_names
from quant_core.sources.mmproj import is_mmproj

from ..text_encoders import kind_of

_NEWER_THAN_OLDEST_HOST = ("Qwen Image 2.1",)
_DIFFUSERS_LAYERS = (".to_q.weight", ".to_out.0.weight", ".net.0.proj.weight")
_OWN_LOADER = "Use the loader that the file was made for."


def _unknown_keys(keys: Collection[str]) -> str:
    return (
        f"No model that is known here has tensor names such as {some(keys, 2)}. {_OWN_LOADER} Updating ComfyUI helps "
        "only if the model came out for ComfyUI after your version did."
    )


def for_unknown_model(tensors: Mapping[str, Tensor], path: Path) -> str:
    model = identify(tensors)
    if kind := model.other_kind(tensors) or other_kind(tensors):
        return f"It looks like {kind}."
    is_encoder = kind_of(with_encoder_names(tensors)) or has_llama_cpp_names(tensors) or is_mmproj(tensors)
    if is_encoder or model.component is TEXT_ENCODER:
        return f"It is a text encoder, or part of one: use {TEXT_ENCODER.own_loader}."
    if model.family and model.family.name in _NEWER_THAN_OLDEST_HOST:
        return f"It is {model.family.name}, which this ComfyUI does not have yet. Update ComfyUI."
    name = model_config(path).get("_class_name")
    if model.in_diffusers_names or (model.family and not name):
        return f"It has only some of its family's layers, or is a variant that ComfyUI does not support. {_OWN_LOADER}"
    if name or any(key.endswith(_DIFFUSERS_LAYERS) for key in tensors):
        what = f"It is the Diffusers model {name}" if name else "Its layers are named as in Diffusers"
        return (
            f"{what}, and Quant Core cannot translate its layer names into ComfyUI's. Use the file that is published "
            "for ComfyUI if there is one, or open this one with Diffusers."
        )
    return _unknown_keys(tensors)


def for_unknown_encoder(tensors: Mapping[str, Tensor]) -> str:
    if kind := mistaken_kind(tensors):
        return kind.strip()
    model = identify(tensors)
    if model.component is DIFFUSION_MODEL and (model.family or model.in_diffusers_names or model.prefix):
        return f"It holds a diffusion model and no text encoder: use {DIFFUSION_MODEL.own_loader}."
    if has_llama_cpp_names(tensors):
        return "It has llama.cpp's names, for an architecture that ComfyUI does not use. Choose another encoder."
    return _unknown_keys(tensors)


def for_missing(missing: Collection[str], unused: Collection[str]) -> str:
    """`missing` are the model's tensors that the file lacks, and `unused` are the file's that the model lacks."""
    if any("embeddings_connector." in key for key in missing):
        return (
            f"It lacks LTX-2's text connectors: {some(missing, 2)}. Diffusers stores them in a folder named "
            "connectors. Put that folder next to the model's folder, or use a file that includes the connectors."
        )
    if unused:
        return (
            f"It lacks {some(missing)}, and has {some(unused)} instead.{mistaken_kind(unused)} So it is in a format, "
            f"or is a variant of the model, that Quant Core does not know. {_OWN_LOADER}"
        )
    return f"It lacks {some(missing)}. It was saved without them, so use a file that holds the whole model."
