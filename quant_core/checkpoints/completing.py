"""Add to a checkpoint what ComfyUI expects inside the model's file, but the publisher stored beside it or left out."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..comfy_format.diffusers_names import Naming, assemblies, naming_of
from ..comfy_format.encoder_names import tokenizer_key, with_encoder_names
from ..comfy_format.ltx_config import supplied_config
from ..comfy_format.prefixes import KEY_PREFIXES, behind
from ..errors import QuantError
from ..sources import companions
from .opening import OpenedFile, naming

Open = Callable[[Path], OpenedFile]
_PARTS = {
    "LTX": ("connectors", ("video_connector.", "audio_connector.")),
    "Anima and Cosmos Predict2": ("text_conditioner", ("",)),
}
"""For each family, the pipeline folder that holds the rest of ComfyUI's model, and the key prefixes to take from it."""


def _with_part(opened: OpenedFile, prefix: str, path: Path, family: str, open_part: Open) -> OpenedFile:
    name, wanted = _PARTS.get(family, ("", ()))
    folder = companions.part_beside(path, name) if name else None
    if folder is None or any(key.startswith(f"{prefix}{name}.") for key in opened.tensors):
        return opened
    part = open_part(folder)

    def moved(values: Mapping[str, Any]) -> dict[str, Any]:
        return {f"{prefix}{name}.{key}": value for key, value in values.items() if key.startswith(wanted)}

    return replace(
        opened,
        tensors=opened.tensors | moved(part.tensors),
        dialects=opened.dialects | moved(part.dialects),
        deferred=opened.deferred | moved(part.deferred),
    )


def _settings_as_tensors(model: Mapping[str, Tensor], names: Naming | None, path: Path) -> dict[str, Tensor]:
    """Turn the settings in Diffusers' configs into the tensors from which ComfyUI reads them."""
    family, settings = names.family if names else "", {}
    if "txt_norm.weight" in model and companions.model_config(path).get("zero_cond_t"):  # Qwen-Image-Edit-2511
        settings["__index_timestep_zero__"] = torch.empty(0)
    if family == "MiniMax H3":
        config = companions.model_config(path)
        count, theta = config.get("rope_freq_dim", 16), config.get("rope_theta", 10000.0)
        if count not in range(1, 1024) or not isinstance(theta, int | float):
            raise QuantError(
                "The rope_freq_dim or rope_theta in its config.json is not a valid number. Correct that file."
            )
        settings["rope.inv_freq"] = 1 / theta ** (torch.arange(count) / count)
    if family == "Stable Diffusion and SDXL" and "add_embedding.linear_1.weight" in model:
        scheduler = companions.scheduler_config(path)
        if scheduler.get("prediction_type") == "v_prediction":
            settings["v_pred"] = torch.empty(0)
            if scheduler.get("rescale_betas_zero_snr"):
                settings["ztsnr"] = torch.empty(0)
    return settings


def _model_prefix(tensors: Mapping[str, Tensor]) -> str:
    """Return the key prefix of the file's diffusion model, if it is one of those that may need completing."""
    for prefix in KEY_PREFIXES:
        inside = behind(prefix, tensors)
        if naming_of(inside) or "patchify_proj.weight" in inside or "txt_norm.weight" in inside:
            return prefix
    return ""


def completed(opened: OpenedFile, path: Path, open_part: Open) -> tuple[OpenedFile, list[str]]:
    """Return the completed checkpoint, and notes for the report. The checkpoint's own keys keep their names."""
    with naming(opened.name):
        prefix = _model_prefix(opened.tensors)
        names = naming_of(behind(prefix, opened.tensors))
        if names:
            opened = _with_part(opened, prefix, path, names.family, open_part)
        model = behind(prefix, opened.tensors)
        added = {prefix + key: value for key, value in _settings_as_tensors(model, names, path).items()}
        key = tokenizer_key(with_encoder_names(opened.tensors))
        if key and key not in opened.tensors and (tokenizer := companions.tokenizer_beside(path, key)) is not None:
            added[key] = tokenizer
        # LTX's tensors are only renamed and never joined, so each has one source key.
        if names and names.family == "LTX":
            model = {own: model[assembly.keys[0]] for own, assembly in assemblies(names, model).items()}
        metadata, facts = supplied_config(model, opened.metadata, lambda: companions.model_config(path))
    return replace(opened, tensors=added | opened.tensors, metadata=opened.metadata | metadata), facts
