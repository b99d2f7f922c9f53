"""Packed layers that ComfyUI can stream and patch."""

import functools
from collections.abc import Iterator
from typing import Any, cast

import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from quant_core.comfy_format.modules import has_stock_forward
from quant_core.dialects.adoption import adopt
from quant_core.errors import QuantError
from quant_core.kernels import linear
from quant_core.layers import PackedModule, QuantLinear, look_up
from quant_core.tensor import as_parameter, is_packed

from .adapters import Adapter, Merger

_EXTRAS = ("input_scale", "pre_quant_scale")


class HostLayer(PackedModule):
    """What the patcher needs of a packed layer."""

    comfy_cast_weights = True
    weight_function: list[Any]
    bias_function: list[Any]
    resident = False
    adapter: Adapter | None = None
    hook_adapter: Adapter | None = None
    """Takes the place of `adapter`, whose patches it includes, while a hook is active."""

    def convert_weight(self, weight: Tensor, **kwargs: Any) -> Tensor:
        return weight.dequantize() if isinstance(weight, QuantizedTensor) else weight

    def set_weight(self, weight: Tensor, **kwargs: Any) -> None:
        raise QuantError("A node tried to round a quantized weight again. Move that node before Quantize Model.")


class PackedLinear(HostLayer, QuantLinear, comfy.ops.manual_cast.Linear):
    weight_only = False
    """Never round the input. Text encoders run this way, as they do in ComfyUI."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        QuantLinear.__init__(self, weight, bias)
        self.weight_function, self.bias_function = [], []

    def forward(self, input: Tensor) -> Tensor:
        comfy.ops.run_every_op()
        # Asking for the weight's own dtype keeps it packed on its way to the device.
        weight, bias, stream = comfy.ops.cast_bias_weight(
            self, None, dtype=self.weight.dtype, device=input.device, bias_dtype=input.dtype, offloadable=True
        )
        try:
            adapter = self.hook_adapter or self.adapter
            patched = adapter.patched(weight) if adapter is not None and adapter.dense else weight
            output = linear(input, patched, bias, self.weight_only)
        finally:
            comfy.ops.uncast_bias_weight(self, weight, bias, stream)
        return output if adapter is None else adapter.add_branch(output, input)

    forward_comfy_cast_weights = forward


class PackedTable(HostLayer):
    """Mixed into a token table's own class, which may scale the rows that it looks up."""

    def forward_comfy_cast_weights(self, input: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        adapter, dtype = self.hook_adapter or self.adapter, out_dtype or self.weight.dtype
        functions = [function for function in self.weight_function if not isinstance(function, Merger)]
        if functions or (adapter is not None and adapter.dense):
            table = self.convert_weight(self.weight) if adapter is None else adapter.patched(self.weight)
            for function in functions:
                table = function(table)
            rows = table[input.to(table.device)].to(input.device, dtype)
        else:
            rows = look_up(self.weight, input, dtype)
        if adapter is not None and adapter.up is not None and adapter.down is not None:
            rows = rows + (adapter.up[input.to(adapter.up.device)] @ adapter.down).to(rows)
        return rows


@functools.cache
def _table_class(original: type) -> type:
    return type(f"Packed{original.__name__}", (PackedTable, original), {})


def packed_layer(layer: Any, weight: Tensor) -> nn.Module:
    """A layer like the given one around a quantized weight. A table is changed in place."""
    if not isinstance(layer, nn.Embedding):
        return PackedLinear(weight, layer.bias).train(layer.training)
    if not isinstance(layer, PackedTable):
        layer.__class__ = _table_class(cast(type, type(layer)))
    layer.weight = as_parameter(weight)
    layer.__dict__.pop("comfy_cast_weights", None)
    return layer


def float_layer(layer: PackedLinear, weight: Tensor) -> nn.Module:
    plain = comfy.ops.manual_cast.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    plain.weight = as_parameter(weight)
    if layer.bias is not None:
        plain.bias = as_parameter(layer.bias)
    plain.weight_comfy_model_dtype = weight.dtype
    return plain.train(layer.training)


def is_linear(module: nn.Module) -> bool:
    """ComfyUI's mixed precision Linear is not an nn.Linear."""
    is_mixed = isinstance(module, comfy.ops.CastWeightBiasOp) and hasattr(module, "_orig_shape")
    return isinstance(module, nn.Linear) or (is_mixed and len(getattr(module, "_orig_shape", ())) == 2)


def adopted_layers(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each layer that ComfyUI loaded in quantized form, with a packed layer over the same bytes."""
    for layer in list(model.modules()):
        weight = getattr(layer, "weight", None)
        if isinstance(layer, HostLayer) or not isinstance(weight, QuantizedTensor):
            continue
        if isinstance(layer, nn.Embedding) or (is_linear(layer) and has_stock_forward(layer)):
            extras = {name: getattr(layer, name).detach() for name in _EXTRAS if getattr(layer, name, None) is not None}
            weight = adopt(weight, extras, getattr(layer, "_full_precision_mm_config", False))
            if is_packed(weight):
                yield layer, packed_layer(layer, weight)
