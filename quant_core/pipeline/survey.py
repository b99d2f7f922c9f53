"""Describes a model's layers for the planner, from its modules or from a file's tensors."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ..backends.packed import COMPUTE_DTYPES
from ..comfy_format.components import TOKEN_TABLES
from ..comfy_format.identity import ModelIdentity
from ..comfy_format.modules import has_stock_forward
from ..errors import QuantError
from ..layouts.float8 import FP8, is_plain_fp8
from ..layouts.merged import MERGED
from ..planning import Layer, Reason
from ..tensor import is_packed, is_plain, unwrap

_TABLE = re.compile(
    "|".join([r"(\w+_)?(emb|embed|embeddings?)|wte|wpe|relative_attention_bias|embed_positions", *TOKEN_TABLES])
)
_ADAPTER = re.compile(r"(^|\.)lora(_(A|B|up|down)|(_layer|_linear_layer)?\.(up|down))(\.|$)")
"""The usual names of a LoRA's matrices, where it is not PEFT's."""


def _skip_reason(weight: Tensor | None, module: nn.Module | None) -> Reason | None:
    if weight is not None and is_packed(weight) and unwrap(weight).layout == MERGED:
        return Reason.HAS_LORA
    if weight is not None and not isinstance(weight, QuantizedTensor):
        if not is_plain(weight) or not weight.is_floating_point() or weight.ndim != 2:
            return Reason.WHOLE_NUMBERS if module is None else Reason.OTHER_LIBRARY
        if module is not None and module.state_dict().keys() - {"weight", "bias"}:
            # Beside a weight of one byte, these are another library's scales.
            return Reason.OTHER_LIBRARY if weight.dtype.itemsize == 1 else Reason.MORE_TENSORS
    return (
        None if module is None or isinstance(module, nn.Embedding) or has_stock_forward(module) else Reason.OWN_FORWARD
    )


def survey_layer(
    name: str, weight: Tensor | None, module: Any = None, dtype: torch.dtype = torch.bfloat16, **facts: Any
) -> Layer:
    """Describe one layer. `dtype` is the compute dtype for an fp8 weight. `facts` override the other fields."""
    if weight is None or nn.parameter.is_lazy(weight):
        shape = (module.out_features, module.in_features)
        return replace(Layer(name, shape, skip_reason=_skip_reason(weight, module), dtype=dtype), **facts)
    packed = unwrap(weight) if is_packed(weight) else None
    layer = Layer(
        name,
        (weight.shape[0], weight.shape[-1]),
        is_table=isinstance(module, nn.Embedding),
        is_fp8=packed.layout == FP8 if packed else weight.dtype.itemsize == 1,
        is_quantized=isinstance(weight, QuantizedTensor) and not (packed and is_plain_fp8(packed)),
        skip_reason=_skip_reason(weight, module),
        dtype=weight.dtype if weight.dtype in COMPUTE_DTYPES else dtype,
    )
    return replace(layer, **facts)


def weight_in(module: nn.Module) -> Tensor | None:
    """Another library's layer may have no weight, or something else under that name."""
    weight = getattr(module, "weight", None)
    return weight if isinstance(weight, Tensor) else None


def saved_tensors(model: nn.Module) -> list[Tensor]:
    """The model's parameters and saved buffers. A tied weight is listed once."""
    tensors = {id(value): value for value in model.state_dict(keep_vars=True).values()}
    return [value for value in tensors.values() if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)]


def _adapter_modules(model: nn.Module) -> set[int]:
    """The ids of the modules inside PEFT's adapters. Each of its wrappers names the children that hold them."""
    return {
        id(inner)
        for wrapper in model.modules()
        for name, child in wrapper.named_children()
        if name in getattr(type(wrapper), "adapter_layer_names", ())
        for inner in child.modules()
    }


def survey_linears(model: nn.Module) -> list[Layer]:
    """The Linear layers of any module. Their weights may be missing, or on the meta device."""
    linears = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.Linear) and name]
    if not linears:
        raise QuantError("The model holds no Linear layer. If it is one itself, wrap it in nn.Sequential.")
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    adapters, layers = _adapter_modules(model), []
    for name, module in linears:
        layer = survey_layer(name, weight_in(module), module)
        if id(module) in adapters or _ADAPTER.search(name):
            layer = replace(layer, skip_reason=Reason.ADAPTER)
        elif owners[id(weight_in(module))] > 1 and not layer.skip_reason:
            layer = replace(layer, skip_reason=Reason.TIED)
        layers.append(layer)
    return layers


def survey_file(tensors: Mapping[str, Tensor], identity: ModelIdentity) -> list[Layer]:
    """With no modules to look at, a table is told from a Linear by its name and by having no bias."""
    layers, read = [], identity.widths_read()
    for name in identity.matrices:
        facts: dict[str, Any] = {"is_table": identity.component.is_token_table(name), "width_is_read": name in read}
        if (
            not facts["is_table"]
            and _TABLE.fullmatch(name.rpartition(".")[2])
            and f"{identity.prefix}{name}.bias" not in tensors
        ):
            facts["skip_reason"] = Reason.NAMED_LIKE_TABLE
        layers.append(survey_layer(name, tensors[identity.key_of(name)], **facts))
    return layers
