"""Save a patcher with its patches merged in, one tensor at a time."""

import functools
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

from quant_core import files, paths, state
from quant_core.adoption import repack
from quant_core.devices import CPU, on_device_or_cpu
from quant_core.errors import QuantError, some
from quant_core.guard import Guard, guarded
from quant_core.report import format_size
from quant_core.stock import opens_with
from quant_core.tensor import as_parameter, is_packed, unwrap

from .adapters import merged, merged_dtype, merged_shape
from .describe import encoder_opens_in_stock
from .detection import builds, opens_in_stock, root_of, source_metadata
from .guard import encoder_guard, model_guard
from .layers import is_linear
from .patcher import compute_dtype
from .progress import progress
from .text_encoders import encoders_of, file_keys, tokenizer_state
from .tree import Source, Tree


class Contents:
    """A module's tensors as they will be saved. A patched one is only computed when its turn comes."""

    def __init__(self, patcher: Any, module: nn.Module, prefix: str) -> None:
        self._patcher, self._prefix = patcher, prefix
        self._originals = module.state_dict()
        self.linears = [name for name, layer in module.named_modules() if is_linear(layer)]
        self.forms = dict(self._originals)
        self._pending = {key for key in self.forms if prefix + key in patcher.patches}
        self.repacked = [key for key in self._pending if is_packed(self.forms[key])]
        for key in list(self._pending):
            tensor = self.forms[key]
            shape = merged_shape(prefix + key, tensor, patcher.patches[prefix + key])
            if not is_packed(tensor):
                self.forms[key] = torch.empty(shape, dtype=merged_dtype(tensor, compute_dtype(patcher)), device="meta")
            elif shape != tensor.shape:
                raise QuantError(f"A LoRA changes the shape of {key}, which is quantized. Load it before quantizing.")
            elif not unwrap(tensor).method:  # Made by another program, so its form may change.
                self.forms[key] = self.final(key)
                self._pending.remove(key)

    def final(self, key: str) -> Tensor:
        if key not in self._pending:
            return self.forms[key]
        return on_device_or_cpu(functools.partial(self._merge, key), self._patcher.load_device)[0]

    def _merge(self, key: str, device: torch.device) -> Tensor:
        tensor = self._originals[key]
        values = merged(self._prefix + key, tensor, self._patcher.patches[self._prefix + key], device)
        if is_packed(tensor):
            return as_parameter(repack(unwrap(tensor), values), CPU)
        return values.to(CPU, self.forms[key].dtype)


@dataclass(frozen=True)
class Saved:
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
    contents: Contents,
    names: Mapping[str, str],
    extra: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    guard: Guard | None,
    advance: Callable[[], None],
) -> Path:
    """`names` gives each key's name in the file."""
    keys = {name: key for key, name in names.items()}
    tensors, entries = guarded({names[key]: value for key, value in contents.forms.items()} | dict(extra), guard)

    def final(name: str, value: Tensor) -> Tensor:
        advance()
        return contents.final(keys[name]) if name in keys else value

    return files.write_file(targets, tensors, {**metadata, **entries}, final)


def _lines(path: Path, contents: Contents, quantize_node: str) -> list[str]:
    name = path.relative_to(folder_paths.get_output_directory()).as_posix()
    lines = [f"Saved {name} ({format_size(path.stat().st_size)})."]
    if contents.repacked:
        lines.append(
            f"LoRAs or other patches were merged into {len(contents.repacked)} quantized layers, which were rounded "
            f"a second time. Adding them before {quantize_node} is more accurate."
        )
    if any(is_packed(value) and unwrap(value).layout == "grouped_int4" for value in contents.forms.values()):
        lines.append("torchao stores 8da4w with one value to a byte, so the file is larger than the model in memory.")
    return lines


def _unsaved(patcher: Any, model: nn.Module, saved: tuple[str, ...]) -> list[str]:
    names = [name for name, _ in model.named_parameters() if not name.startswith(saved) and "logit_scale" not in name]
    lines = [f"Warning: not saved, as such a file has no place for them: {some(names)}."] if names else []
    if patcher.weight_wrapper_patches or patcher.forced_hooks or any(patcher.injections.values()):
        lines.append(
            "Warning: hooks, bypass LoRAs and other patches that act while the model runs are not in the file."
        )
    return lines


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + key: value for key, value in tensors.items()}


def _markers(model: Any) -> dict[str, Tensor]:
    """Tensors by which ComfyUI tells the kinds of SDXL and PixArt apart. The loader consumed them."""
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


def _require_quantized(model: nn.Module, quantize_node: str, stock_node: str) -> None:
    if not any(isinstance(weight, QuantizedTensor) for weight in model.parameters()):
        raise QuantError(
            f"The input has no quantized layer. Put {quantize_node} before this node, or use {stock_node}."
        )


@dataclass(frozen=True)
class Written:
    path: Path
    contents: Contents
    opens_in_stock: bool
    builds: bool
    """Whether ComfyUI builds the same model from the file."""


def write_model(patcher: Any, model: nn.Module, targets: Iterable[Path]) -> Written:
    """Write a copy of the patcher's tree under the first of the targets that is free."""
    root, prefix = root_of(model)
    contents, metadata = Contents(patcher, root, prefix), source_metadata(patcher)
    config, markers = getattr(model, "model_config", None), _markers(model)
    # ComfyUI knows PixelDiT by a prefix that it strips while loading.
    inner = next((p for p in ("", "core.") if builds(_prefixed(p, contents.forms) | markers, metadata, config)), None)
    forms = _prefixed(inner or "", contents.forms)
    # The loader would mistake these beginnings for a prefix.
    outer = "model.diffusion_model." if any(key.startswith(("model.", "net.")) for key in forms) else ""
    stock = opens_in_stock(forms, metadata)
    guard = None if stock else model_guard(forms, metadata, [(inner or "") + name for name in contents.linears], outer)
    names = {key: outer + (inner or "") + key for key in contents.forms}
    with progress(len(names)) as advance:
        path = _write(targets, contents, names, markers, metadata, guard, advance)
    return Written(path, contents, stock, inner is not None)


def save_model(patcher: Any, filename_prefix: str) -> Saved:
    target = paths.resolve_prefix(Path(folder_paths.get_output_directory()), filename_prefix)
    model = Tree(Source.of(patcher)).model
    _require_quantized(model, "Quantize Model", "ModelSave")
    written = write_model(patcher, model, paths.numbered(target))
    lines = _lines(written.path, written.contents, "Quantize Model")
    if written.builds:
        forms = written.contents.forms.values()
        lines.append(opens_with(forms, written.opens_in_stock, "Load Diffusion Model", "Load Prequantized"))
    else:
        lines.append("Warning: ComfyUI will not build this same model from the file's tensors. Keep the original file.")
    return Saved([written.path], lines + _unsaved(patcher, model, (root_of(model)[1],)))


def save_text_encoders(clip: Any, filename_prefix: str) -> Saved:
    """One file for each encoder, as ComfyUI's loaders take them."""
    target = paths.resolve_prefix(Path(folder_paths.get_output_directory()), filename_prefix)
    patcher = clip.patcher
    model = Tree(Source.of(patcher)).model
    _require_quantized(model, "Quantize Text Encoder", "CLIPSave")
    encoders = encoders_of(model)
    prefixes = {name: f"{name}.transformer.".lstrip(".") for name in encoders}
    written, lines = [], []
    try:
        with progress(len(model.state_dict())) as advance:
            for name, encoder in encoders.items():
                contents = Contents(patcher, encoder.transformer, prefixes[name])
                names = file_keys(contents.forms)
                forms = {names[key]: value for key, value in contents.forms.items()}
                stock = encoder_opens_in_stock(forms)
                linears = [names.get(f"{layer}.weight", "").removesuffix(".weight") for layer in contents.linears]
                guard = None if stock else encoder_guard(forms, linears)
                path = target.with_name(f"{target.name}_{name}") if len(encoders) > 1 else target
                extra = tokenizer_state(clip, name)
                metadata = source_metadata(patcher)
                written.append(_write(paths.numbered(path), contents, names, extra, metadata, guard, advance))
                lines += _lines(written[-1], contents, "Quantize Text Encoder")
                lines.append(opens_with(forms.values(), stock, "Load CLIP", "Load Prequantized Text Encoder"))
    except BaseException:
        for path in written:
            path.unlink()
        raise
    return Saved(written, lines + _unsaved(patcher, model, tuple(prefixes.values())))


def state_for_stock_save(patcher: Any, prefix: str) -> dict[str, Tensor]:
    """For ComfyUI's own save nodes. They write no header of ours, so only what they can read back may pass."""
    if patcher.is_clip:
        raise QuantError("This node cannot save a quantized text encoder. Use Save Quantized Text Encoder.")
    model = Tree(Source.of(patcher)).model
    contents = Contents(patcher, model.get_submodule(prefix.rstrip(".")), prefix)
    if not opens_in_stock(contents.forms, source_metadata(patcher)):
        raise QuantError(
            "ComfyUI could not read this model back from a file of its own. Use Save Quantized Model, "
            "or put Dequantize Once before this node."
        )
    tensors = {}
    for key in contents.forms:
        tensors.update({name: part.detach().cpu() for name, part in state.store(key, contents.final(key))[0].items()})
    return tensors
