"""Builds the report on a ModelPatcher: its layers, their kernels, and which loader could open it once saved."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from quant_core.backends import PackedBackend
from quant_core.comfy_format.components import Component
from quant_core.comfy_format.stock_loader import StockLoader
from quant_core.families import TEXT_ENCODER
from quant_core.kernels import describe_kernel
from quant_core.pipeline.measure import damage_warnings, is_damaged
from quant_core.pipeline.report import Report, method_of
from quant_core.pipeline.wording import kernel_lines
from quant_core.planning import Layer
from quant_core.planning.formats import INT8
from quant_core.planning.guidance import runs_fast
from quant_core.tensor import is_packed, unwrap, wrap

from .detection import EncoderLoader, ModelLoader
from .runtime.host_layers import PackedLinear, is_linear
from .runtime.model_facts import component_of, compute_dtype, root_of
from .runtime.origin import origin_of
from .text_encoders import encoders_of, file_keys


def listed_layers(root: nn.Module, component: Component) -> dict[str, Any]:
    """Return the Linear layers and the token embedding tables, by name."""
    return {
        name: module
        for name, module in root.named_modules()
        if is_linear(module) or (isinstance(module, nn.Embedding) and component.is_token_table(name))
    }


def _loaders(patcher: Any, root: nn.Module) -> list[StockLoader]:
    """Return how ComfyUI's built-in loader would read each file that the patcher would be saved as."""
    files = [encoder.transformer.state_dict() for encoder in encoders_of(root).values() if patcher.is_clip]
    metadata = origin_of(patcher).metadata
    loaders = [EncoderLoader({name: file[key] for key, name in file_keys(file).items()}, metadata) for file in files]
    return [*loaders] or [ModelLoader(root.state_dict(), metadata)]


def misread_by_load_clip(root: nn.Module, layers: Sequence[Layer], metadata: Mapping[str, str]) -> set[str]:
    """The layers of a CLIP's encoders that must stay in float, if Load CLIP is to open their files."""
    int8, misread = INT8.backend(), set()
    assert isinstance(int8, PackedBackend)
    for encoder_name, encoder in encoders_of(root).items():
        prefix, file = f"{encoder_name}.transformer.".lstrip("."), encoder.transformer.state_dict()
        own = [x for x in layers if x.name.startswith(prefix) and not x.skip_reason and not int8.unfit(x.shape)]
        usual = {x for x in own if x.is_table or not TEXT_ENCODER.protects(x.name, x.shape)}
        # Load CLIP reads every quantized layer of some encoders and none of others. For a few encoders it ignores the
        # scale of the output head or of the token table. So try ever smaller sets until the file opens.
        for tried in (set(own), usual, {x for x in usual if not x.is_table}, set()):
            packed = {f"{x.name.removeprefix(prefix)}.weight": wrap(int8.config.empty(x.shape, x.dtype)) for x in tried}
            tensors = {name: packed.get(key, file[key]) for key, name in file_keys(file).items()}
            if EncoderLoader(tensors, metadata).opens:
                break
        misread |= {x.name for x in layers if x.name.startswith(prefix) and x not in tried}
    return misread


def _kernels(layers: Iterable[Any], device: torch.device, dtype: torch.dtype) -> tuple[list[str], float | None]:
    """The report's lines about kernels, and the share of the quantized weights that run on a fast kernel."""
    methods: dict[str, list[str]] = {}
    is_fast: dict[object, bool] = {}
    fast = total = 0
    for layer in layers:
        if isinstance(layer, PackedLinear) and is_packed(layer.weight):
            weight, method = unwrap(layer.weight), method_of(layer.weight)
            kernel = describe_kernel(weight, device, dtype, layer.weight_only)
            methods.setdefault(kernel, []).append(method)
            if (kind := (method, kernel, weight.shape)) not in is_fast:
                is_fast[kind] = not layer.weight_only and runs_fast(weight, device, dtype)
            total += layer.weight.numel()
            fast += layer.weight.numel() if is_fast[kind] else 0
    return kernel_lines(methods, device), fast / total if total else None


def describe(patcher: Any) -> Report:
    root, dtype = root_of(patcher.model)[0], compute_dtype(patcher)
    layers = listed_layers(root, component_of(patcher))
    weights = {name: getattr(layer, "weight", None) for name, layer in layers.items()}
    report = Report.of(weights, patcher.model.state_dict().values())
    kernels, report.fast_share = _kernels(layers.values(), patcher.load_device, dtype)
    loaders = _loaders(patcher, root)
    # Report on the files that would not open, if there are any, or else on those with quantized weights.
    reported = [loader for loader in loaders if not loader.opens] or [x for x in loaders if x.weights] or loaders
    report.size, report.stock = patcher.model_size(), reported[0].opens
    report.facts = kernels
    report.opens_with = list(dict.fromkeys(loader.sentence("Once you save it, the file") for loader in reported))
    # Many files lack CLIP's text_projection, and ComfyUI then leaves that tensor uninitialized.
    floats = {key: tensor for key, tensor in root.state_dict().items() if "text_projection" not in key}
    report.warnings += damage_warnings([key for key, tensor in floats.items() if is_damaged(key, tensor)])
    return report
