"""Loads a diffusion model with its weights still packed. No float weight is allocated for a quantized layer."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.memory_management
import comfy.model_management
import comfy.sd
import comfy.utils

from quant_core.checkpoints.completing import completed
from quant_core.checkpoints.opening import OpenedFile, naming, open_checkpoint
from quant_core.comfy_format.prefixes import protective_prefix
from quant_core.errors import QuantError, some
from quant_core.pipeline.report import Report
from quant_core.sources.companions import with_companions
from quant_core.sources.safetensors import read_only
from quant_core.store.digests import SourceFiles

from ..describe import describe
from ..runtime.origin import origin_in
from ..runtime.patcher import derive
from ..runtime.tree import ModuleTree, OriginalModel
from . import advice
from .key_names import in_comfyui_names
from .model_files import model_path, open_model
from .module_shapes import UnrecognisedModel, fitted_to_modules, for_any_module, with_shapes_restored
from .operations import LoadLog, is_too_large_to_copy, operations
from .unused import refuse_needed

_MARKERS = ("v_pred", "ztsnr", "edm_", "model_sampling.", "pos_embed")
"""Keys by which ComfyUI configures a model, and which belong to no layer."""
_OTHER_PARTS = re.compile(
    r"(vae|first_stage_model|text_encoders?\w*|cond_stage_model|conditioner|audio_vae|vocoder|text_embedding_projection)\."
)


def finish(patcher: Any, paths: Sequence[Path], metadata: dict[str, str]) -> Any:
    """Turn the patcher that ComfyUI's loader built into one that can run and patch packed layers."""
    tree = ModuleTree(OriginalModel.of(patcher))
    tree.require_separate()
    origin = origin_in(paths, tree.model, metadata=metadata, is_mapped=True)
    # Hook LoRAs write into float weights. With DynamicVRAM on, files are mapped read-only, and only a dynamic
    # patcher takes a copy first.
    is_safe = patcher.is_dynamic() or not comfy.memory_management.aimdo_enabled
    return derive(patcher, tree, {}, origin, in_place=is_safe and is_too_large_to_copy(tree.model.parameters()))


def _parts(keys: Iterable[str]) -> str:
    return some(dict.fromkeys(key.partition(".")[0] for key in keys))


def _build_model(
    path: Path, open_file: Callable[[Path], OpenedFile], lazy: bool
) -> tuple[Any, dict[str, str], list[str]]:
    """The patcher, the file's metadata, and what the report should say of the file."""
    opened, supplied = completed(open_file(path), path, open_file)
    with naming(opened.name):
        try:
            patcher, facts = with_shapes_restored(opened.tensors, lambda t: _build(replace(opened, tensors=t), lazy))
        except UnrecognisedModel as error:
            raise QuantError(f"{error} {advice.for_unknown_model(opened.tensors, path)}") from None
    return patcher, opened.metadata, supplied + facts


def _build(opened: OpenedFile, lazy: bool) -> tuple[Any, list[str]]:
    inside, outside = in_comfyui_names(opened.tensors, opened.metadata, lazy)
    log, patcher = LoadLog(lazy, not lazy and is_too_large_to_copy(inside.values())), None
    outer = protective_prefix(inside)
    markers = {key: opened.tensors[key] for key in outside if key.startswith(_MARKERS)}
    tensors = {outer + key: value for key, value in for_any_module(markers | inside).items()}
    if inside:
        with fitted_to_modules():
            options = {"custom_operations": operations(log)}
            patcher = comfy.sd.load_diffusion_model_state_dict(tensors, options, metadata=dict(opened.metadata))
    if patcher is None:
        raise UnrecognisedModel("ComfyUI does not recognise it as a diffusion model.")
    # ComfyUI removes from `tensors` all that it uses.
    unused_keys = [*log.unexpected(), *(key for key in tensors if not outer), *outside]
    unused_keys = [key for key in unused_keys if not key.startswith(_MARKERS) and not _OTHER_PARTS.match(key)]
    parameters = dict(patcher.model.diffusion_model.named_parameters())
    if missing := [key for key in log.missing() if key in parameters]:
        raise QuantError(advice.for_missing(missing, unused_keys))
    refuse_needed(unused_keys, patcher.model.diffusion_model)
    facts = [f"Not used, because ComfyUI's model has no such tensors: {some(unused_keys)}."] if unused_keys else []
    if others := [key for key in outside if _OTHER_PARTS.match(key)]:
        facts.append(f"Not loaded, as they are not part of the diffusion model: {_parts(others)}.")
    return patcher, facts


def load_model(name: str) -> tuple[Any, Report]:
    return load_model_at(model_path("diffusion_models", name))


def load_model_at(path: Path) -> tuple[Any, Report]:
    patcher, metadata, facts = _build_model(path, open_model, lazy=False)
    patcher = finish(patcher, [path], metadata)
    report = describe(patcher)
    report.facts += facts
    return patcher, report


def _open_read_only(path: Path) -> OpenedFile:
    opened = open_checkpoint(path, fast=True, reader=read_only)
    # The mapping cannot be written to, and ComfyUI may change vectors in place.
    opened.tensors.update({key: value.clone() for key, value in opened.tensors.items() if value.ndim < 2})
    return opened


def load_lazily(path: Path) -> tuple[Any, list[str]]:
    """Load a model whose Linear weights stay in the file, so it may exceed RAM. It can be quantized but not run."""
    files = SourceFiles(with_companions(path))
    patcher, metadata, facts = _build_model(path, _open_read_only, lazy=True)
    patcher.model.quant_core = origin_in([path], patcher.model, metadata=metadata, lazy_files=files)
    return patcher, facts
