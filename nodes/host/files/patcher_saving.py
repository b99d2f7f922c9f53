"""Saves a ModelPatcher to a file, one tensor at a time, with its LoRAs and other patches merged in."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.model_base
import comfy.supported_models
import folder_paths
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from quant_core.checkpoints import files, state
from quant_core.checkpoints.metadata import carried_over
from quant_core.comfy_format.prefixes import protective_prefix
from quant_core.comfy_format.stock_loader import StockLoader
from quant_core.errors import QuantError, format_size, some
from quant_core.layouts.integer import GROUPED_INT4
from quant_core.support.devices import CPU
from quant_core.tensor import is_packed, to_float, unwrap

from ..detection import EncoderLoader, ModelLoader, ReleasedModelLoader, builds
from ..progress import announce, progress
from ..runtime.contents import TensorsToSave
from ..runtime.host_layers import float_layer, is_linear
from ..runtime.model_facts import component_of, root_of
from ..runtime.origin import Origin, origin_of
from ..runtime.tree import ModuleTree, OriginalModel
from ..text_encoders import encoders_of, file_keys, tokenizer_state
from .model_files import first_copy_of, new_names, whereabouts
from .outputs import OutputKind
from .stored_dtype import source_dtype


@dataclass(frozen=True)
class SaveResult:
    """The files that a save node wrote, and the lines that it shows."""

    files: list[Path]
    lines: list[str]

    def ui(self) -> dict[str, Any]:
        folder = Path(folder_paths.get_output_directory())
        inside = [path.relative_to(folder) for path in self.files]
        return {
            "text": ["\n".join(self.lines)],
            "files": [
                {"filename": path.name, "subfolder": "/".join(path.parent.parts), "type": "output"} for path in inside
            ],
        }


def _write(
    targets: Iterable[Path],
    contents: TensorsToSave,
    names: Mapping[str, str],
    extra: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    loader: StockLoader,
    advance: Callable[[], None],
    origin: Mapping[str, Any],
) -> Path:
    """`names` gives each key's name in the file."""
    keys = {name: key for key, name in names.items()}
    linears = [names[key].removesuffix(".weight") for layer in contents.linears if (key := f"{layer}.weight") in names]
    forms = {names[key]: value for key, value in contents.forms.items()}
    tensors, entries = state.guarded(forms | dict(extra), loader, linears, **origin)

    def final(name: str, value: Tensor) -> Tensor:
        advance()
        return contents.final(keys[name]) if name in keys else value

    return files.write_file(targets, tensors, {**carried_over(metadata), **entries}, final)


def _header(origin: Origin, contents: TensorsToSave, names_source: bool = True) -> dict[str, Any]:
    source = {"source": {"name": origin.paths[0].name}} if names_source and len(origin.paths) == 1 else {}
    return source | {"calibrated": contents.is_calibrated}


def _lines(path: Path, contents: TensorsToSave, loader: StockLoader) -> list[str]:
    name = path.relative_to(folder_paths.get_output_directory()).as_posix()
    lines = [f"Saved {name} ({format_size(path.stat().st_size)})."]
    if contents.from_source:
        lines.append(
            f"The LoRAs were merged into the original weights of {len(contents.from_source)} layers, which were then "
            "quantized once."
        )
    if contents.adapted:
        lines.append(
            f"The original model cannot be read, so the LoRAs of {len(contents.adapted)} layers were saved "
            "unquantized next to the quantized weights. To merge the LoRAs into the weights, connect the original "
            f"model with its LoRAs to {loader.component.quantize_node}."
        )
    if contents.in_float:
        lines.append(
            "These layers were saved unquantized, because quantizing them again would weaken their LoRAs or other "
            f"patches: {some(contents.in_float)}."
        )
    if any(weight.layout == GROUPED_INT4 for weight in loader.weights):
        lines.append("torchao stores 8da4w with one value to a byte, so the file is larger than the model in memory.")
    return lines


def _unsaved(patcher: Any, model: nn.Module, saved: tuple[str, ...]) -> list[str]:
    """Return warnings about the parts and patches of the model that the file does not hold."""
    names = [name for name, _ in model.named_parameters() if not name.startswith(saved) and "logit_scale" not in name]
    lines = []
    if names:
        lines.append(
            f"Warning: these tensors were not saved, because this kind of file has no place for them: {some(names)}. "
            "Keep the original file if you need them."
        )
    if patcher.weight_wrapper_patches or patcher.forced_hooks or any(patcher.injections.values()):
        lines.append(
            "Warning: hooks, bypass LoRAs and other patches that act while the model runs are not in the file. Add "
            "their nodes again after you load it."
        )
    return lines


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + key: value for key, value in tensors.items()}


def _markers(model: Any) -> dict[str, Tensor]:
    """Return the marker tensors by which ComfyUI tells the variants of SDXL and PixArt apart.

    ComfyUI's loader removes them, so they are rebuilt from the model's configuration.
    """
    config = getattr(model, "model_config", None)
    if isinstance(config, comfy.supported_models.PixArtAlpha) and "input_size" in config.unet_config:
        return {"pos_embed": torch.empty(1, (config.unet_config["input_size"] // 2) ** 2, 0)}
    if not isinstance(config, comfy.supported_models.SDXL):
        return {}
    settings, kinds = model.model_config.sampling_settings, comfy.model_base.ModelType
    if model.model_type == kinds.EDM:
        return {"edm_mean": torch.empty(0), "edm_std": torch.empty(0)}
    if model.model_type == kinds.V_PREDICTION_EDM:
        return {
            f"edm_vpred.{name}": torch.tensor(settings[name]) for name in ("sigma_max", "sigma_min") if name in settings
        }
    if model.model_type == kinds.V_PREDICTION:
        return {"v_pred": torch.empty(0)} | ({"ztsnr": torch.empty(0)} if settings.get("zsnr") else {})
    return {}


def _quantized_tree(patcher: Any, stock_node: str) -> nn.Module:
    return _require_quantized(patcher, ModuleTree(OriginalModel.of(patcher)).model, stock_node)


def _require_quantized(patcher: Any, model: nn.Module, stock_node: str) -> nn.Module:
    quantize_node = component_of(patcher).quantize_node
    if not any(isinstance(weight, QuantizedTensor) for weight in model.parameters()):
        raise QuantError(
            f"The input has no quantized layer. Put {quantize_node} before this node, or use {stock_node}."
        )
    return model


@dataclass(frozen=True)
class WrittenFile:
    """A saved file, with its contents and the way that ComfyUI's built-in loader will read it."""

    path: Path
    contents: TensorsToSave
    loader: StockLoader
    builds: bool
    """Whether ComfyUI builds the same model from the file."""


def write_model(
    patcher: Any, model: nn.Module, targets: Iterable[Path], read_by: type[ModelLoader] = ModelLoader, **facts: Any
) -> WrittenFile:
    """Write a copy of the patcher's model to the first target that does not exist. `facts` go into its header."""
    root, prefix = root_of(model)
    contents, origin = TensorsToSave(patcher, root, prefix), origin_of(patcher)
    metadata = origin.metadata
    contents.narrow(source_dtype(origin))
    config, markers = getattr(model, "model_config", None), _markers(model)
    # ComfyUI knows PixelDiT by a prefix that it strips while loading.
    inner = next((p for p in ("", "core.") if builds(_prefixed(p, contents.forms) | markers, metadata, config)), None)
    forms = _prefixed(inner or "", contents.forms)
    outer = protective_prefix(forms)
    loader = read_by(forms, metadata, outer)
    names = {key: outer + (inner or "") + key for key in contents.forms}
    with progress(len(names)) as advance:
        path = _write(targets, contents, names, markers, metadata, loader, advance, _header(origin, contents) | facts)
    return WrittenFile(path, contents, loader, inner is not None)


def save_model(patcher: Any, filename_prefix: str) -> SaveResult:
    targets, model = new_names(OutputKind.MODEL, filename_prefix), _quantized_tree(patcher, "ModelSave")
    announce("Saving")
    written = write_model(patcher, model, targets)
    path = first_copy_of(written.path)
    lines = _lines(path, written.contents, written.loader)
    if written.builds:
        lines.append(written.loader.sentence())
    else:
        lines.append(
            "Warning: ComfyUI will mistake the saved file for a different kind of model, so it may not load. "
            "Keep the original file."
        )
    stock = written.loader.component.stock_loader if written.builds and written.loader.opens else ""
    lines += whereabouts(OutputKind.MODEL, path, filename_prefix, stock)
    return SaveResult([path], lines + _unsaved(patcher, model, (root_of(model)[1],)))


def save_for_others(patcher: Any, path: Path, facts: Mapping[str, Any]) -> list[str]:
    """Save a model for the newest ComfyUI release, even if the running one lacks its formats. Return warnings."""
    tree, loader = ModuleTree(OriginalModel.of(patcher)), ReleasedModelLoader({}, {})
    # A layer that the plan left as it was may still be in the source's format. One such layer would lock ComfyUI out.
    for layer in filter(is_linear, list(tree.model.modules())):
        weight: Any = layer.weight
        if is_packed(weight) and not loader.runs(unwrap(weight)):
            tree.replace(layer, float_layer(layer, to_float(weight, weight.dtype, CPU)))
    model = _require_quantized(patcher, tree.model, "ModelSave")
    written = write_model(patcher, model, [path], ReleasedModelLoader, **facts)
    if not written.builds:
        path.unlink()
        raise QuantError(
            "ComfyUI would mistake the saved file for a different kind of model, so the file was not kept. Connect "
            "the model straight from its loader, without nodes that change its architecture."
        )
    return _unsaved(patcher, model, (root_of(model)[1],))


def save_text_encoders(clip: Any, filename_prefix: str) -> SaveResult:
    """Save one file for each encoder of the CLIP, as ComfyUI's loaders expect."""
    patcher = clip.patcher
    announce("Saving")
    model = _quantized_tree(patcher, "CLIPSave")
    encoders = encoders_of(model)
    prefixes = {name: f"{name}.transformer.".lstrip(".") for name in encoders}
    origin = origin_of(patcher)
    written, metadata = [], origin.metadata
    try:
        with progress(len(model.state_dict())) as advance:
            for name, encoder in encoders.items():
                contents = TensorsToSave(patcher, encoder.transformer, prefixes[name])
                contents.narrow(source_dtype(origin))
                names = file_keys(contents.forms)
                loader = EncoderLoader({names[key]: value for key, value in contents.forms.items()}, metadata)
                targets = new_names(OutputKind.ENCODER, filename_prefix, f"_{name}" if len(encoders) > 1 else "")
                extra = tokenizer_state(clip, name)
                header = _header(origin, contents, len(encoders) == 1)
                path = _write(targets, contents, names, extra, metadata, loader, advance, header)
                written.append(WrittenFile(path, contents, loader, builds=True))
    except BaseException:
        for each in written:
            each.path.unlink()
        raise
    paths, lines = [first_copy_of(each.path) for each in written], []
    for path, each in zip(paths, written, strict=True):
        stock = each.loader.component.stock_loader if each.loader.opens else ""
        lines += [*_lines(path, each.contents, each.loader), each.loader.sentence()]
        lines += whereabouts(OutputKind.ENCODER, path, filename_prefix, stock)
    return SaveResult(paths, lines + _unsaved(patcher, model, tuple(prefixes.values())))
