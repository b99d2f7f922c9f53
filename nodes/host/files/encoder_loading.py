"""Loads text encoders with their weights still packed. No float weight is allocated for a quantized layer."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sd
import comfy.utils
import folder_paths
import torch
from torch import Tensor, nn

from quant_core.checkpoints.completing import completed
from quant_core.checkpoints.opening import naming
from quant_core.comfy_format.encoder_names import TOKENIZERS
from quant_core.errors import QuantError, some
from quant_core.pipeline.report import Report
from quant_core.sources.llama_cpp import ARCHITECTURE
from quant_core.sources.mmproj import is_mmproj
from quant_core.tensor import is_packed

from ..describe import describe
from ..text_encoders import clip_type, encoders_of, kind_of, with_patcher
from . import absent, advice
from .encoder_files import encoders_in, require_tokenizer
from .model_files import model_path, open_model
from .model_loading import finish
from .module_shapes import fitted_to_modules, for_any_module, is_placeholder
from .operations import DeferredLayer, LoadLog, operations
from .unused import refuse_needed
from .vision import EncoderFile, attach_chosen

_OPTIONAL = re.compile(r"text_projection|lm_head|logit_scale|position_ids|visual|vision|audio|multi_modal|embed_vision")
"""Parts that published text encoders often leave out."""


def _open(paths: Sequence[Path]) -> list[EncoderFile]:
    files = [(path, completed(open_model(path), path, open_model)[0]) for path in paths]
    encoders = [e for path, opened in files if not is_mmproj(opened.tensors) for e in encoders_in(path, opened)]
    encoders.sort(key=lambda encoder: not kind_of(encoder.for_comfyui()))  # ComfyUI takes the tokenizer from the first.
    for path, opened in files:
        if is_mmproj(opened.tensors):
            attach_chosen(encoders, path, opened)
    for encoder in encoders:
        if beside := encoder.find_mmproj():
            encoder.attach(beside, open_model(beside))
    return encoders


def _unused_prefixes(model: nn.Module) -> tuple[str, ...]:
    """Return the key prefixes of the layers that the model has but never runs.

    Gemma 4's last blocks reuse the keys and values of earlier blocks, so converters drop their projections.
    """
    configs: list[Any] = [
        module.config
        for module in model.modules()
        if getattr(getattr(module, "config", None), "num_kv_shared_layers", 0)
    ]
    blocks = [n for c in configs for n in range(c.num_hidden_layers - c.num_kv_shared_layers, c.num_hidden_layers)]
    return tuple(f"model.layers.{n}.self_attn.{name}." for n in blocks for name in ("k_proj", "v_proj", "k_norm"))


def _empty_layers(model: nn.Module) -> list[str]:
    """The layers that no file had, and that the model may run."""
    unused_prefixes = _unused_prefixes(model)
    empty = (name for name, module in model.named_modules() if isinstance(module, DeferredLayer) and module.is_empty)
    return [name for name in empty if not f"{name}.".endswith(unused_prefixes)]


def _require_whole(model: nn.Module, contents: list[dict[str, Tensor]], kind: str, log: LoadLog) -> None:
    """Raise if the files lack a layer or a whole encoder, which ComfyUI would leave uninitialized."""
    unused_prefixes = _unused_prefixes(model)
    if missing := [key for key in log.missing() if not _OPTIONAL.search(key) and not key.startswith(unused_prefixes)]:
        raise QuantError(
            f"{advice.for_missing(missing, log.unexpected())} Also check the node's type input, which is {kind}."
        )
    if empty := [name for name in _empty_layers(model) if not _OPTIONAL.search(name)]:
        parts = dict.fromkeys(name.partition(".")[0] for name in empty)
        raise QuantError(
            f"The type {kind} also needs the text encoder {some(parts)}. Choose its file in another clip_name input."
        )
    for tensors in contents:
        if kind_of(tensors) == "CLIP_G" and not {"text_projection", "text_projection.weight"} & tensors.keys():
            raise QuantError("Its CLIP-G lacks the text_projection that makes the pooled output. Use another file.")


def _build(encoders: list[EncoderFile], kind: str, log: LoadLog) -> Any:
    contents = [for_any_module(encoder.for_comfyui()) for encoder in encoders]
    has_packed = any(is_packed(value) for tensors in contents for value in tensors.values())
    if not any(map(kind_of, contents)):
        raise QuantError(f"ComfyUI does not recognise it as a text encoder. {advice.for_unknown_encoder(contents[0])}")
    for encoder in encoders:
        require_tokenizer(encoder)
    options = {
        "custom_operations": operations(log),
        "initial_device": comfy.model_management.text_encoder_offload_device(),
    }
    embeddings = folder_paths.get_folder_paths("embeddings")
    with fitted_to_modules():
        clip = comfy.sd.load_text_encoder_state_dicts(contents, embeddings, clip_type(kind), options)
    model = clip.patcher.model
    if has_packed and not any(map(is_packed, model.parameters())):
        raise QuantError(f"The type {kind} does not use this text encoder. Set type to match your diffusion model.")
    _require_whole(model, contents, kind, log)
    refuse_needed(log.unexpected(), *(encoder.transformer for encoder in encoders_of(model).values()))
    return clip


def _remove_incomplete_towers(
    model: nn.Module, encoders: list[EncoderFile], missing: set[str]
) -> tuple[list[str], list[str]]:
    """Remove the vision and audio parts that the files leave incomplete. Return facts and warnings to report."""
    facts, warnings = [], []
    source = next((encoder for encoder in encoders if encoder.architecture or encoder.has_tower), encoders[0])
    for built in (encoder.transformer for encoder in encoders_of(model).values()):
        messages, takes_images = {}, bool(absent.modules_for(built, "image"))
        missing_keys = absent.lacking(built, "image", missing)
        if missing_keys and source.mmproj:
            raise QuantError(f"{source.mmproj.name}: It lacks {some(missing_keys)}. Choose another mmproj file.")
        if missing_keys:
            what = f"{some(missing_keys)} of its vision tower" if source.has_tower else "its vision tower"
            messages["image"] = f"The text encoder cannot read images, because it lacks {what}. {source.remedy()}"
            warnings.append(
                f"the text encoder lacks {what}, so it reads only text, and giving it an image will fail. "
                f"{source.remedy()}"
            )
        elif source.mmproj and takes_images:
            facts.append(f"Vision tower: {source.mmproj.name}.")
        if absent.lacking(built, "audio", missing):
            messages["audio"] = (
                "The text encoder cannot read audio, because its files lack the audio part. Quant Core does not read "
                "that part from an mmproj file. Use the model's safetensors file."
            )
            facts.append("The files have no audio part, so giving the text encoder audio will fail.")
        absent.leave_out(built, messages)
    return facts, warnings


def _zero_missing_layers(model: nn.Module) -> None:
    """Fill the optional layers that no file had with zeros."""
    empty = {name: m for name, m in model.named_modules() if isinstance(m, DeferredLayer) and m.is_empty}
    for key, tensor in list(model.named_parameters()):
        if tensor.is_meta or key.rpartition(".")[0] in empty:
            comfy.utils.set_attr_param(model, key, torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu"))
    for module in empty.values():
        module.is_empty = False


def load_text_encoders(names: Sequence[str], kind: str) -> tuple[Any, Report]:
    clip_type(kind)
    paths, log = [model_path("text_encoders", name) for name in names], LoadLog(in_place=True)
    encoders = _open(paths)
    paths += [encoder.mmproj for encoder in encoders if encoder.mmproj and encoder.mmproj not in paths]
    with naming(" and ".join(path.name for path in paths)):
        clip = _build(encoders, kind, log)
    model, metadata = clip.patcher.model, dict(encoders[0].metadata) if len(encoders) == 1 else {}
    facts, warnings = _remove_incomplete_towers(model, encoders, set(log.missing()))
    if not warnings:  # The architecture is needed only to recognise a saved file that lacks its vision tower.
        metadata.pop(ARCHITECTURE, None)
    if empty := _empty_layers(model):
        warnings.append(
            f"the files lack the optional layers {some(empty)}, so those were filled with zeros. Most models "
            "never use them. If the pictures ignore the prompt, download the complete text encoder."
        )
    _zero_missing_layers(model)
    patcher = finish(clip.patcher, [encoder.path for encoder in encoders], metadata)
    placeholders = {
        key for encoder in encoders for key, value in encoder.for_comfyui().items() if is_placeholder(value)
    }
    if unused := [key for key in log.unexpected() if key not in (*TOKENIZERS, *placeholders)]:
        facts.append(f"Not used by the type {kind}: {some(unused)}.")
    report = describe(patcher)
    report.facts += facts
    report.warnings += warnings
    return with_patcher(clip, patcher), report
