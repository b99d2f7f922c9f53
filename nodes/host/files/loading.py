"""Build a model or text encoders around packed weights. No float weight is made for a quantized layer."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sd
import comfy.utils
import folder_paths
import torch
from torch import Tensor

from quant_core.checkpoints.foreign import mistaken_kind
from quant_core.checkpoints.identity import SourceFiles
from quant_core.checkpoints.opening import Opened, naming, open_checkpoint
from quant_core.comfy_format.prefixes import protective_prefix
from quant_core.errors import QuantError, some
from quant_core.pipeline.report import Report
from quant_core.sources.folders import files_of
from quant_core.sources.safetensors import read_only
from quant_core.tensor import is_packed, sized

from ..describe import describe
from ..runtime.patcher import derive
from ..runtime.tree import Original, Tree
from ..text_encoders import clip_type, kind_of, with_patcher
from .key_names import in_comfyui_names
from .model_files import model_path, open_model
from .operations import Deferred, LoadLog, operations

_MARKERS = ("v_pred", "ztsnr", "edm_", "model_sampling.", "pos_embed")
"""Keys by which ComfyUI configures a model, and which belong to no layer."""
_OTHER_PARTS = re.compile(
    r"(vae|first_stage_model|text_encoders?\w*|cond_stage_model|conditioner|audio_vae|vocoder|text_embedding_projection)\."
)
_OPTIONAL = re.compile(r"text_projection|lm_head|logit_scale|position_ids|visual|vision|audio|multi_modal|embed_vision")
"""Parts that published text encoders often leave out."""
_ENCODER_IN_CHECKPOINT = re.compile(
    r"((?:text_encoders\.\w+|cond_stage_model|conditioner\.embedders\.\d+)\.transformer\.)"
)


def _for_any_module(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A module that is not one of ours copies its weight, and for that a packed one has to decode itself."""
    return {key: sized(value) if is_packed(value) else value for key, value in tensors.items()}


@contextmanager
def _shapes_checked() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        detail = next(line.strip() for line in str(error).splitlines() if "size mismatch" in line)
        raise QuantError(f"It does not fit ComfyUI's model: {detail} Update ComfyUI, or fetch it again.") from error


def _finish(patcher: Any, metadata: dict[str, str], files: SourceFiles) -> Any:
    tree = Tree(Original.of(patcher))
    tree.model.quant_core_metadata, tree.model.quant_core_files = metadata, files
    return derive(patcher, tree, {})


def _parts(keys: Iterable[str]) -> str:
    return some(dict.fromkeys(key.partition(".")[0] for key in keys))


def _build_model(opened: Opened, lazy: bool = False) -> tuple[Any, list[str]]:
    """The patcher, and what the report should say of the file."""
    inside, outside = in_comfyui_names(opened.tensors, opened.metadata, lazy)
    log, patcher = LoadLog(lazy), None
    outer = protective_prefix(inside)
    markers = {key: opened.tensors[key] for key in outside if key.startswith(_MARKERS)}
    tensors = {outer + key: value for key, value in _for_any_module(markers | inside).items()}
    if inside:
        with _shapes_checked():
            options = {"custom_operations": operations(log)}
            patcher = comfy.sd.load_diffusion_model_state_dict(tensors, options, metadata=dict(opened.metadata))
    if patcher is None:
        hint = mistaken_kind(opened.tensors) or " Update ComfyUI, or choose another file."
        if kind_of(opened.tensors):
            hint = " It is a text encoder: use Load Prequantized Text Encoder."
        raise QuantError(f"ComfyUI does not recognise it as a diffusion model.{hint}")
    parameters = dict(patcher.model.diffusion_model.named_parameters())
    if missing := [key for key in log.missing() if key in parameters]:
        raise QuantError(f"It lacks {some(missing)}. The file is incomplete: fetch or save it again.")
    # ComfyUI removes from `tensors` all that it uses.
    strays = [*log.unexpected(), *(key for key in tensors if not outer), *outside]
    if strays := [key for key in strays if not key.startswith(_MARKERS) and not _OTHER_PARTS.match(key)]:
        raise QuantError(
            f"It holds {some(strays)}, for which ComfyUI's model has no place. "
            "Update ComfyUI, or use the loader that the file was made for."
        )
    others = [key for key in outside if key not in markers]
    return patcher, [f"Not loaded, as they are not part of the diffusion model: {_parts(others)}."] if others else []


def load_model(name: str) -> tuple[Any, Report]:
    path = model_path("diffusion_models", name)
    files, opened = SourceFiles(files_of(path)), open_model(path)
    with naming(opened.name):
        patcher, facts = _build_model(opened)
    patcher = _finish(patcher, opened.metadata, files)
    report = describe(patcher)
    report.facts += facts
    return patcher, report


def load_lazily(path: Path) -> tuple[Any, list[str]]:
    """A patcher that is fit only to be quantized: its Linear weights are still in the file, which may exceed RAM."""
    files, opened = SourceFiles(files_of(path)), open_checkpoint(path, fast=True, reader=read_only)
    # The mapping cannot be written to, and ComfyUI may change vectors in place.
    opened.tensors.update({key: value.clone() for key, value in opened.tensors.items() if value.ndim < 2})
    with naming(opened.name):
        patcher, facts = _build_model(opened, lazy=True)
    patcher.model.quant_core_metadata, patcher.model.quant_core_lazy = opened.metadata, True
    patcher.model.quant_core_files = files
    return patcher, facts


def _encoders_in(opened: Opened) -> list[dict[str, Tensor]]:
    """The tensors of each encoder in a file. Only an all-in-one checkpoint has several."""
    found: dict[str, dict[str, Tensor]] = {}
    for key, value in opened.tensors.items():
        if match := _ENCODER_IN_CHECKPOINT.match(key):
            found.setdefault(match[1], {})[key.removeprefix(match[1])] = value
    shared = {
        key.removeprefix("text_encoders."): v for key, v in opened.tensors.items() if key.endswith("spiece_model")
    }
    return [_for_any_module(tensors | shared) for tensors in found.values() or [opened.tensors]]


def load_text_encoders(names: Sequence[str], kind: str) -> tuple[Any, Report]:
    kind_of_clip, log = clip_type(kind), LoadLog()
    paths = [model_path("text_encoders", name) for name in names]
    sources, files = SourceFiles(file for path in paths for file in files_of(path)), list(map(open_model, paths))
    contents = [tensors for opened in files for tensors in _encoders_in(opened)]
    offered = sum(is_packed(value) for tensors in contents for value in tensors.values())
    options = {
        "custom_operations": operations(log),
        "initial_device": comfy.model_management.text_encoder_offload_device(),
    }
    with naming(" and ".join(opened.name for opened in files)), _shapes_checked():
        if not any(map(kind_of, contents)):
            hint = mistaken_kind(contents[0]) or " For a diffusion model, use Load Prequantized."
            raise QuantError(f"ComfyUI does not recognise it as a text encoder.{hint}")
        embeddings = folder_paths.get_folder_paths("embeddings")
        clip = comfy.sd.load_text_encoder_state_dicts(contents, embeddings, kind_of_clip, options)
        model = clip.patcher.model
        if offered and not any(map(is_packed, model.parameters())):
            raise QuantError(f"The type {kind} has no place for this encoder. Choose the model's type.")
        if missing := [key for key in log.missing() if not _OPTIONAL.search(key)]:
            raise QuantError(
                f"It lacks {some(missing)}. The file is incomplete, or the type {kind} is not its model's."
            )
    for key in [key for key, tensor in model.named_parameters() if tensor.is_meta]:
        comfy.utils.set_attr_param(model, key, torch.zeros_like(model.get_parameter(key), device="cpu"))
    empty = [name for name, module in model.named_modules() if isinstance(module, Deferred) and module.is_empty]
    patcher = _finish(clip.patcher, files[0].metadata if len(files) == 1 else {}, sources)
    report = describe(patcher)
    if empty:
        report.warnings.append(f"the files lack {some(empty)}, which are left at zero.")
    if unused := [key for key in log.unexpected() if key not in ("spiece_model", "tekken_model")]:
        report.facts.append(f"Not used by the type {kind}: {some(unused)}.")
    return with_patcher(clip, patcher), report
