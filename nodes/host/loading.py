"""Build a model around packed weights. No float weight is made for a quantized layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.ops
import comfy.sd
import comfy.utils
import folder_paths
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from quant_core import files, state
from quant_core.errors import QuantError, some
from quant_core.layers import fitted
from quant_core.report import Report
from quant_core.tensor import as_parameter

from .describe import describe
from .layers import PackedLinear, packed_layer
from .patcher import derive
from .text_encoders import clip_type, kind_of, with_patcher
from .tree import Source, Tree

_ENDINGS = (".safetensors", ".sft")
_MARKERS = ("v_pred", "ztsnr", "edm_", "model_sampling.")
"""Keys that say how to sample, and belong to no layer."""


def file_names(folder: str) -> list[str]:
    return [name for name in folder_paths.get_filename_list(folder) if name.lower().endswith(_ENDINGS)]


def _read(folder: str, name: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    found = folder_paths.get_full_path(folder, name)
    if found is None:
        raise QuantError(f"{name} is not in ComfyUI's {folder} folders. Put it there, and refresh the node's list.")
    dtypes, metadata = files.read_header(Path(found))
    # ComfyUI's reader lets DynamicVRAM stream straight from the file, but does not know E8M0.
    own_reader = "F8_E8M0" in dtypes.values()
    tensors = files.read_file(Path(found))[0] if own_reader else comfy.utils.load_torch_file(found)
    return state.unflatten(tensors, metadata), state.without_quantization(metadata)


@dataclass
class _Ledger:
    """torch's own lists of missing and unexpected keys, which ComfyUI only logs."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)


def _operations(ledger: _Ledger) -> type:
    class Deferred(nn.Module):
        """Built on the meta device. Takes the checkpoint's tensors as they are, and becomes packed if they are."""

        weight: Any

        def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
            return self if self.weight.is_meta else super()._apply(fn, recurse)

        def _load_from_state_dict(self, tensors: dict[str, Any], prefix: str, *rest: Any) -> None:
            ledger.missing, ledger.unexpected = rest[2:4]
            own = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
            weight = own.get("weight")
            packed = isinstance(weight, QuantizedTensor)
            strange = [prefix + name for name in own if name not in ("weight", "bias")]
            if strange or (weight is not None and not weight.is_floating_point()):
                raise QuantError(
                    f"{some(strange) or prefix + 'weight'} is part of a quantized format that this release does not "
                    "read, or the file has lost its metadata. Use the loader that the file was made for."
                )
            for name, current in self._parameters.items():
                if current is None:
                    ledger.unexpected.extend([prefix + name] if name in own else [])
                elif name not in own:
                    ledger.missing.append(prefix + name)
                elif packed and name == "weight":
                    # fp8 is how ComfyUI stores a model, not a dtype that a packed weight can present.
                    dtype = current.dtype if current.dtype.itemsize > 1 else None
                    self.weight = as_parameter(fitted(weight, tuple(current.shape), prefix + name), dtype=dtype)
                elif own[name].shape != current.shape:
                    raise QuantError(
                        f"{prefix}{name} has the shape {tuple(own[name].shape)}, but ComfyUI's model for this file "
                        f"needs {tuple(current.shape)}. Update ComfyUI, or fetch the file again."
                    )
                else:
                    self._parameters[name] = as_parameter(own[name], dtype=current.dtype)
            if packed and isinstance(self, nn.Embedding):
                packed_layer(self, self.weight)
            elif packed:
                self.__class__ = PackedLinear

    class Operations(comfy.ops.manual_cast):
        class Linear(Deferred, comfy.ops.manual_cast.Linear):
            def __init__(
                self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
            ) -> None:
                super().__init__(in_features, out_features, bias, "meta", dtype)

        class Embedding(Deferred, comfy.ops.manual_cast.Embedding):
            def __init__(self, *args: Any, device: Any = None, **kwargs: Any) -> None:
                super().__init__(*args, device="meta", **kwargs)

    return Operations


def _finish(patcher: Any, metadata: dict[str, str]) -> Any:
    tree = Tree(Source.of(patcher))
    tree.model.quant_core_metadata = metadata
    return derive(patcher, tree, {})


def load_model(name: str) -> tuple[Any, Report]:
    tensors, metadata = _read("diffusion_models", name)
    ledger = _Ledger()
    options = {"custom_operations": _operations(ledger)}
    patcher = comfy.sd.load_diffusion_model_state_dict(tensors, options, metadata=dict(metadata))
    if patcher is None:
        raise QuantError(
            f"ComfyUI does not recognise {name} as a diffusion model. Update ComfyUI; or, if it is a text encoder, "
            "use Load Prequantized Text Encoder."
        )
    parameters = dict(patcher.model.diffusion_model.named_parameters())
    if missing := [key for key in ledger.missing if key in parameters]:
        raise QuantError(f"{name} lacks {some(missing)}. The file is incomplete: fetch or save it again.")
    if unexpected := [key for key in ledger.unexpected if not key.startswith(_MARKERS)]:
        raise QuantError(
            f"{name} holds {some(unexpected)}, for which ComfyUI's model has no place. "
            "Update ComfyUI, or use the loader that the file was made for."
        )
    patcher = _finish(patcher, metadata)
    return patcher, describe(patcher, {})


def load_text_encoders(names: Sequence[str], kind: str) -> tuple[Any, Report]:
    kind_of_clip = clip_type(kind)
    contents = [_read("text_encoders", name) for name in names]
    if not any(kind_of(tensors) for tensors, _ in contents):
        raise QuantError(
            f"ComfyUI does not recognise {some(names)} as a text encoder. For a model, use Load Prequantized."
        )
    offered = sum(isinstance(value, QuantizedTensor) for tensors, _ in contents for value in tensors.values())
    options = {
        "custom_operations": _operations(_Ledger()),
        "initial_device": comfy.model_management.text_encoder_offload_device(),
    }
    embeddings = folder_paths.get_folder_paths("embeddings")
    clip = comfy.sd.load_text_encoder_state_dicts(
        [tensors for tensors, _ in contents], embeddings, kind_of_clip, options
    )
    model = clip.patcher.model
    used = sum(isinstance(weight, QuantizedTensor) for weight in model.parameters())
    if offered and not used:
        raise QuantError(f"The type {kind} has no place for the encoder in {some(names)}. Choose the model's type.")
    # ComfyUI goes on without a layer that the files lack, such as a projection or a vision tower.
    absent = [key for key, tensor in model.named_parameters() if tensor.is_meta]
    for key in absent:
        comfy.utils.set_attr_param(model, key, torch.zeros_like(model.get_parameter(key), device="cpu"))
    patcher = _finish(clip.patcher, contents[0][1] if len(contents) == 1 else {})
    report = describe(patcher, {})
    if absent:
        report.warnings.append(f"the files lack {some(absent)}, which are left at zero.")
    if used < offered:
        report.warnings.append(f"the type {kind} does not use {offered - used} of the files' quantized layers.")
    return with_patcher(clip, patcher), report
