"""Makes a new patcher in which the quantized layers are float layers again."""

import functools
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from quant_core.comfy_format.modules import has_stock_forward
from quant_core.errors import QuantError, first_line, logger
from quant_core.support.devices import is_out_of_memory, on_device_or_cpu
from quant_core.tensor import is_packed, to_float

from ..progress import progress
from ..runtime.host_layers import float_layer, is_bank, is_linear
from ..runtime.model_facts import compute_dtype
from ..runtime.origin import Origin, origin_of
from ..runtime.patcher import derive, open_tree
from .quantize import make_room


def _refusal(name: str, weight: Any, cause: str) -> QuantError:
    return QuantError(
        f"{name}, in the format {weight._layout_cls}, cannot be dequantized: {cause}. Update Quant Core, or load the "
        "original model."
    )


def _quantized_layers(model: nn.Module) -> dict[str, Any]:
    """Return the quantized layers by name, including those in a layout that only ComfyUI knows."""
    layers = {}
    for key, weight in model.named_parameters():
        if isinstance(weight, QuantizedTensor):
            name, _, part = key.rpartition(".")
            layer = layers[name] = model.get_submodule(name)
            is_known = (
                is_bank(layer) or isinstance(layer, nn.Embedding) or (is_linear(layer) and has_stock_forward(layer))
            )
            if part != "weight" or not is_known:
                raise _refusal(key, weight, f"Quant Core has no unquantized version of a {type(layer).__name__} layer")
    return layers


def _decode(name: str, layer: Any, dtype: torch.dtype, target: torch.device, device: torch.device) -> Tensor:
    try:
        values = to_float(layer.weight, dtype, device)
    except Exception as error:
        if is_packed(layer.weight) or is_out_of_memory(error):
            raise
        raise _refusal(name, layer.weight, first_line(error)) from error
    if (factors := getattr(layer, "pre_quant_scale", None)) is not None:  # ComfyUI's layer scales its input by these.
        values = values * factors.to(values)
    return values.to(target)


def dequantize(patcher: Any, dtype: torch.dtype | None) -> Any:
    """Return a patcher with float weights and the same patches. A dtype of None means the model's compute dtype."""
    if not any(isinstance(weight, QuantizedTensor) for weight in patcher.model.parameters()):
        return patcher.clone()
    make_room(patcher, patcher.load_device)
    tree = open_tree(patcher)
    layers = _quantized_layers(tree.model)
    with progress(len(layers)) as advance:
        for name, layer in layers.items():
            job = functools.partial(_decode, name, layer, dtype or compute_dtype(patcher), patcher.offload_device)
            weight, note = on_device_or_cpu(job, patcher.load_device)
            if note:
                logger.warning("Quant Core: a layer was %s.", note)
            tree.replace(layer, float_layer(layer, weight))
            advance()
    source = origin_of(patcher)
    return derive(
        patcher, tree, patcher.patches, Origin(source.paths, source.metadata, source.dtype, merged=source.merged)
    )
