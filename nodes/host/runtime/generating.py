"""Prepares a packed text encoder to generate text without decoding its weights for each token."""

import functools
from collections.abc import Collection
from typing import Any, cast

import comfy.model_management
import comfy.ops
import torch
from torch import nn

from quant_core.layouts import comfy_format_of
from quant_core.layouts.bank import matrices_of
from quant_core.tensor import as_parameter, unwrap

from .host_layers import HostLayer, PackedBank, PackedLinear, PackedTable


class _QuantizedMatmulSwitch:
    """A mixin that lets ComfyUI's `use_quantized_matmul` turn on activation quantization, as for its own layers."""

    weight: Any
    weight_only: bool

    @property
    def _full_precision_mm(self) -> bool:
        return self.weight_only

    @_full_precision_mm.setter
    def _full_precision_mm(self, value: bool) -> None:
        self.weight_only = value

    def can_use_quantized_matmul(self, disabled_formats: Collection[str]) -> bool:
        matrix = matrices_of(unwrap(self.weight))[0]
        comfy_format = comfy_format_of(matrix)
        return not matrix.settings.get("full_precision") and (
            comfy_format is None or comfy_format.name not in disabled_formats
        )


@functools.cache
def _with_switch(own: type, marker: type) -> type:
    return type(own.__name__, (_QuantizedMatmulSwitch, own, marker), {})


def _head_of(module: Any) -> nn.Module | None:
    """Return the layer whose weight a language model multiplies by to get its logits."""
    inner = getattr(module, "model", None) if hasattr(module, "logits") else None
    return getattr(inner, "lm_head", None) or getattr(inner, "embed_tokens", None)


def prepare_to_generate(model: nn.Module, device: torch.device) -> None:
    marker = getattr(comfy.ops, "MixedPrecisionOp", None)
    dtype = torch.bfloat16 if comfy.model_management.should_use_bf16(device) else torch.float32
    for module in model.modules():
        if marker and type(module) in (PackedLinear, PackedBank):
            module.__class__ = _with_switch(cast(type, type(module)), marker)
        # ComfyUI decodes the head's whole weight unless its dtype is the one in which text is generated.
        if isinstance(head := _head_of(module), HostLayer):
            if isinstance(head, PackedTable):
                head.rows_dtype = head.rows_dtype or head.weight.dtype
            head.weight = as_parameter(head.weight, dtype=dtype)
