"""The report on a patcher."""

from collections.abc import Mapping
from typing import Any

from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from quant_core.kernels import describe_kernel
from quant_core.layouts import label
from quant_core.report import Report, Row
from quant_core.stock import opens_with
from quant_core.tensor import is_packed, true_bytes, unwrap

from .detection import has_stock_layouts, opens_in_stock, root_of, source_metadata
from .layers import TOKEN_TABLES, PackedLinear, is_linear
from .patcher import compute_dtype
from .text_encoders import encoders_of, file_keys, reads_markers


def candidates(root: nn.Module, with_tables: bool) -> dict[str, Any]:
    """The layers that a report lists. Other tables, such as those of positions, are read without a look-up."""

    def is_table(name: str, module: nn.Module) -> bool:
        return with_tables and isinstance(module, nn.Embedding) and name.rpartition(".")[2] in TOKEN_TABLES

    return {name: module for name, module in root.named_modules() if is_linear(module) or is_table(name, module)}


def method_of(weight: Any) -> str:
    """Empty for a float weight."""
    if is_packed(weight):
        return unwrap(weight).method or label(unwrap(weight))
    return weight._layout_cls if isinstance(weight, QuantizedTensor) else ""


def describe(patcher: Any, outcomes: Mapping[str, dict[str, Any]]) -> Report:
    """`outcomes` gives further fields of a layer's row."""
    root, _ = root_of(patcher.model)
    rows, dtype = [], compute_dtype(patcher)
    kernels: dict[str, None] = {}
    for name, layer in candidates(root, patcher.is_clip).items():
        weight = getattr(layer, "weight", None)
        shape, size = ((0, 0), 0) if weight is None else (tuple(weight.shape), true_bytes(weight))
        fields: dict[str, Any] = {"shape": shape, "method": method_of(weight), **outcomes.get(name, {})}
        rows.append(Row(name, size=size, **fields))
        if isinstance(layer, PackedLinear) and is_packed(weight):
            kernel = describe_kernel(unwrap(weight), patcher.load_device, dtype, layer.weight_only)
            kernels[f"Kernel for {rows[-1].method} on {patcher.load_device}: {kernel}"] = None
    tensors = patcher.model.state_dict()
    report = Report(rows, patcher.model_size(), sum(t.numel() for t in tensors.values()), facts=list(kernels))
    if patcher.is_clip:
        report.stock = all(_encoder_opens(encoder.transformer) for encoder in encoders_of(root).values())
        report.facts.append(opens_with(tensors.values(), report.stock, "Load CLIP", "Load Prequantized Text Encoder"))
    else:
        report.stock = opens_in_stock(root.state_dict(), source_metadata(patcher))
        report.facts.append(opens_with(tensors.values(), report.stock, "Load Diffusion Model", "Load Prequantized"))
    return report


def _encoder_opens(transformer: nn.Module) -> bool:
    tensors = transformer.state_dict()
    return encoder_opens_in_stock({name: tensors[key] for key, name in file_keys(tensors).items()})


def encoder_opens_in_stock(tensors: Mapping[str, Tensor]) -> bool:
    """`tensors` has the keys of the file."""
    return not any(map(is_packed, tensors.values())) or (has_stock_layouts(tensors) and reads_markers(tensors))
