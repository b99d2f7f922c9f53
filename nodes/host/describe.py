"""The report on a patcher."""

from typing import Any

from torch import nn

from quant_core.comfy_format.components import Component
from quant_core.comfy_format.stock_loader import StockLoader
from quant_core.kernels import describe_kernel
from quant_core.pipeline.report import Report, method_of
from quant_core.tensor import is_packed, unwrap

from .detection import EncoderLoader, ModelLoader
from .runtime.layers import PackedLinear, is_linear
from .runtime.model import component_of, compute_dtype, root_of
from .runtime.origin import origin_of
from .text_encoders import encoders_of, file_keys


def listed_layers(root: nn.Module, component: Component) -> dict[str, Any]:
    """The Linear layers and the token tables."""
    return {
        name: module
        for name, module in root.named_modules()
        if is_linear(module) or (isinstance(module, nn.Embedding) and component.is_token_table(name))
    }


def _loaders(patcher: Any, root: nn.Module) -> list[StockLoader]:
    """The stock loader's view of each file that the patcher would be saved as."""
    files = [encoder.transformer.state_dict() for encoder in encoders_of(root).values() if patcher.is_clip]
    metadata = origin_of(patcher).metadata
    loaders = [EncoderLoader({name: file[key] for key, name in file_keys(file).items()}, metadata) for file in files]
    return [*loaders] or [ModelLoader(root.state_dict(), metadata)]


def describe(patcher: Any) -> Report:
    root, dtype = root_of(patcher.model)[0], compute_dtype(patcher)
    layers = listed_layers(root, component_of(patcher))
    weights = {name: getattr(layer, "weight", None) for name, layer in layers.items()}
    report = Report.of(weights, patcher.model.state_dict().values())
    kernels = {}
    for layer in layers.values():
        if isinstance(layer, PackedLinear) and is_packed(layer.weight):
            kernel = describe_kernel(unwrap(layer.weight), patcher.load_device, dtype, layer.weight_only)
            kernels[f"Kernel for {method_of(layer.weight)} on {patcher.load_device}: {kernel}"] = True
    loaders = _loaders(patcher, root)
    telling = [loader for loader in loaders if not loader.opens] or [x for x in loaders if x.weights] or loaders
    report.size, report.stock = patcher.model_size(), telling[0].opens
    report.facts = [*kernels, *dict.fromkeys(loader.sentence("Once you save it, the file") for loader in telling)]
    return report
