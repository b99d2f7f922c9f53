"""The packed layers that run inside ComfyUI, which can offload and patch them."""

import contextlib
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
from quant_core.layouts.bank import expert
from quant_core.tensor import PinnableTensor, as_parameter, is_packed, unwrap, wrap

from .adapters import Adapter, Merger

_EXTRAS = ("input_scale", "pre_quant_scale")


class HostLayer(PackedModule):
    """The base of all packed layers inside ComfyUI. It holds the adapters that the patcher binds."""

    weight_class = PinnableTensor
    comfy_cast_weights = True
    comfy_force_forward = True
    """Otherwise ComfyUI may multiply by the weight itself, without the adapter."""
    weight_function: list[Any]
    bias_function: list[Any]
    resident = False
    """Whether ComfyUI has loaded the layer onto its device."""
    adapter: Adapter | None = None
    hook_adapter: Adapter | None = None
    """Takes the place of `adapter`, whose patches it includes, while a hook is active."""
    adapter_ran = False

    def take_adapter(self) -> Adapter | None:
        """The adapter, for a caller that is about to apply it."""
        adapter = self.hook_adapter or self.adapter
        if adapter is not None and not torch.compiler.is_compiling():
            vars(self)["adapter_ran"] = True
        return adapter

    def cast(self, input: Tensor) -> tuple[Tensor, Tensor | None, Any]:
        """Move the weight and bias to the input's device. Asking for the weight's own dtype keeps it packed."""
        return comfy.ops.cast_bias_weight(
            self, None, dtype=self.weight.dtype, device=input.device, bias_dtype=input.dtype, offloadable=True
        )

    def convert_weight(self, weight: Tensor, **kwargs: Any) -> Tensor:
        return weight.dequantize() if isinstance(weight, QuantizedTensor) else weight

    def set_weight(self, weight: Tensor, **kwargs: Any) -> None:
        raise QuantError(
            "A node of another pack tried to overwrite a quantized weight. Move the nodes that change weights, such "
            "as other packs' LoRA loaders, before the node that quantizes."
        )


class PackedLinear(HostLayer, QuantLinear, comfy.ops.manual_cast.Linear):
    """A Linear layer with a packed weight and an optional adapter."""

    weight_only = False
    """Whether the activations stay unquantized. Text encoders run this way, as they do in ComfyUI."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        QuantLinear.__init__(self, weight, bias)
        self.weight_function, self.bias_function = [], []

    def forward(self, input: Tensor) -> Tensor:
        comfy.ops.run_every_op()
        weight, bias, stream = self.cast(input)
        try:
            adapter = self.take_adapter()
            patched = adapter.patched(weight) if adapter is not None and adapter.dense else weight
            output = linear(input, patched, bias, self.weight_only)
        finally:
            comfy.ops.uncast_bias_weight(self, weight, bias, stream)
        return output if adapter is None else adapter.add_branch(output, input)

    forward_comfy_cast_weights = forward


class WidenedLayer(PackedLinear):
    """Replaces a packed layer while a LoRA changes its shape. Its float weight has all patches merged in."""

    def __init__(self, original: PackedLinear, weight: Tensor) -> None:
        super().__init__(weight, None)
        self.bias = original.bias
        self.__dict__.update({name: hooks for name, hooks in vars(original).items() if name.startswith("_forward_")})
        self.__dict__["original"] = original  # It must not be a child module, which ComfyUI would load.


class PackedTable(HostLayer):
    """A packed token embedding. It is mixed into the table's own class, which may scale the rows it looks up."""

    rows_dtype: torch.dtype | None = None
    """The dtype of the looked-up rows, if it differs from the weight's."""
    state_dict = nn.Module.state_dict
    """ComfyUI's own quantized table would write the weight's parts as those of its format."""

    def host_rows(self, input: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        """ComfyUI calls this for a table that is not on the device. Our look-up never moves the table."""
        return self(input, out_dtype=out_dtype)

    def forward_comfy_cast_weights(self, input: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        adapter, dtype = self.take_adapter(), out_dtype or self.rows_dtype or self.weight.dtype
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


class Bank(comfy.ops.CastWeightBiasOp, nn.Module):
    """A bank of experts, with the calls of ComfyUI's `MoEExperts`. Its weight is (experts, outputs, inputs)."""

    comfy_cast_weights = True
    weight: Any
    weight_only = False
    _resident_bank: tuple[Tensor, Tensor | None] | None = None

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        nn.Module.__init__(self)
        self.num_experts, self.out_features, self.in_features = weight.shape
        self.weight = as_parameter(weight)
        self.register_parameter("bias", None if bias is None else as_parameter(bias))
        self.weight_function: list[Any] = []
        self.bias_function: list[Any] = []

    cast = HostLayer.cast

    def patched(self, weight: Tensor) -> Tensor:
        return weight

    @contextlib.contextmanager
    def bank_resident(self, input: Tensor) -> Iterator["Bank"]:
        weight, bias, stream = self.cast(input)
        try:
            self._resident_bank = (self.patched(weight), bias)
            yield self
        finally:
            self._resident_bank = None
            comfy.ops.uncast_bias_weight(self, weight, bias, stream)

    def expert_weight(self, index: int) -> Tensor:
        return _expert(self.weight, index)

    def expert_linear(self, input: Tensor, index: int) -> Tensor:
        if self._resident_bank is None:
            with self.bank_resident(input):
                return self.expert_linear(input, index)
        weight, bias = self._resident_bank
        return linear(input, _expert(weight, index), None if bias is None else bias[index], self.weight_only)


def _expert(bank: Any, index: int) -> Tensor:
    return wrap(expert(unwrap(bank), index)) if is_packed(bank) else bank[index]


class PackedBank(HostLayer, Bank):
    """A bank of experts with a packed weight."""

    def patched(self, weight: Tensor) -> Tensor:
        adapter = self.take_adapter()
        return weight if adapter is None else adapter.patched(weight)


@functools.cache
def _table_class(original: type) -> type:
    return type(f"Packed{original.__name__}", (PackedTable, original), {})


def packed_layer(layer: Any, weight: Tensor) -> nn.Module:
    """Return a layer like the given one, with this quantized weight. An embedding is changed in place."""
    if not isinstance(layer, nn.Embedding):
        return (PackedBank if is_bank(layer) else PackedLinear)(weight, layer.bias).train(layer.training)
    if not isinstance(layer, PackedTable):
        layer.__class__ = _table_class(cast(type, type(layer)))
    layer.weight = as_parameter(weight)
    layer.__dict__.pop("comfy_cast_weights", None)
    vars(layer).update(quant_format=None, layout_type=None)  # ComfyUI would otherwise decode the bytes in that format.
    return layer


def float_layer(layer: Any, weight: Tensor) -> nn.Module:
    """Return a float layer like the given quantized one, with this weight."""
    plain: Any
    if is_bank(layer):
        plain = Bank(weight.view(layer.num_experts, layer.out_features, layer.in_features), layer.bias)
    elif isinstance(layer, nn.Embedding):
        plain = comfy.ops.manual_cast.Embedding(*weight.shape, padding_idx=layer.padding_idx, device="meta")
        plain.weight = as_parameter(weight)
    else:
        plain = comfy.ops.manual_cast.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
        plain.weight = as_parameter(weight)
        if layer.bias is not None:
            plain.bias = as_parameter(layer.bias)
    plain.weight_comfy_model_dtype = weight.dtype
    return plain.train(layer.training)


def is_bank(module: nn.Module) -> bool:
    return hasattr(module, "expert_linear") and hasattr(module, "weight")


def is_linear(module: nn.Module) -> bool:
    """ComfyUI's mixed precision Linear is not an nn.Linear."""
    is_mixed = isinstance(module, comfy.ops.CastWeightBiasOp) and len(getattr(module, "_orig_shape", ())) == 2
    return isinstance(module, nn.Linear) or (is_mixed and not is_bank(module))


def adopted_layers(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield each layer that ComfyUI loaded in quantized form, with a packed layer that shares its bytes."""
    for layer in list(model.modules()):
        weight: Any = layer._parameters.get("weight")
        if isinstance(layer, HostLayer) or not isinstance(weight, QuantizedTensor):
            continue
        is_stacked = is_bank(layer) and weight.ndim == 3
        if isinstance(layer, nn.Embedding) or is_stacked or (is_linear(layer) and has_stock_forward(layer)):
            extras = {name: getattr(layer, name).detach() for name in _EXTRAS if getattr(layer, name, None) is not None}
            weight = adopt(weight, extras, getattr(layer, "_full_precision_mm_config", False))
            if is_packed(weight):
                yield layer, packed_layer(layer, weight)
