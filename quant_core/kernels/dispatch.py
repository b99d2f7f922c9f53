"""Handlers for torch's matmul and indexing operators, for code that uses a packed weight outside its layer.

An output head that is tied to a token embedding is such code. For any other operator, comfy-kitchen dequantizes the
whole weight.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from comfy_kitchen.tensor.base import dequantize_args, register_layout_op
from torch import Tensor

from ..tensor import QuantCoreLayout, is_packed, is_plain
from .look_up import look_up
from .product import linear

aten = torch.ops.aten
Handler = Callable[..., Tensor | None]


def _handles(operator: Any) -> Callable[[Handler], Handler]:
    """Register a handler for an operator. If the handler returns None, the operator runs on dequantized arguments."""

    def register(handler: Handler) -> Handler:
        def run(first: Any, args: Any, kwargs: Any) -> Tensor:
            result = handler(*args, **kwargs)
            return operator(*dequantize_args(args), **dequantize_args(kwargs)) if result is None else result

        register_layout_op(operator, QuantCoreLayout)(run)
        return handler

    return register


def _is_matrix(weight: Tensor) -> bool:
    return is_packed(weight) and weight.ndim == 2


@_handles(aten.t.default)
def _transposed(weight: Any) -> Tensor | None:
    if not isinstance(weight, QuantizedTensor) or weight.ndim != 2:
        return None
    params = replace(weight._params, orig_shape=tuple(weight.shape)[::-1], transposed=not weight._params.transposed)
    with torch.inference_mode(weight.is_inference()):  # A view must be an inference tensor exactly if its base is.
        return QuantizedTensor(weight._qdata, weight._layout_cls, params)


@_handles(aten.linear.default)
def _linear(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    if not _is_matrix(weight) or not is_plain(x) or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    weight._params.note_use()
    return linear(x.detach(), weight, bias, weight_only=True)


@_handles(aten.mm.default)
def _mm(x: Tensor, right: Any) -> Tensor | None:
    return _addmm(None, x, right)


@_handles(aten.matmul.default)
def _matmul(x: Tensor, right: Any) -> Tensor | None:
    return _addmm(None, x, right)


@_handles(aten.addmm.default)
def _addmm(bias: Tensor | None, x: Tensor, right: Any, beta: float = 1, alpha: float = 1) -> Tensor | None:
    is_transposed = isinstance(right, QuantizedTensor) and getattr(right._params, "transposed", False)
    return _linear(x, _transposed(right), bias) if is_transposed and beta == alpha == 1 else None


@_handles(aten.embedding.default)
def _embedding(weight: Any, indices: Tensor, *for_gradients: Any) -> Tensor | None:
    if not _is_matrix(weight):
        return None
    weight._params.note_use()
    return look_up(weight, indices, weight.dtype).to(weight.device)


@_handles(aten.index_select.default)
def _index_select(weight: Any, dim: int, indices: Tensor) -> Tensor | None:
    return _embedding(weight, indices.reshape(-1)) if dim == 0 else None


@_handles(aten.index.Tensor)
def _index(weight: Any, indices: list[Tensor | None]) -> Tensor | None:
    rows = indices[0] if len(indices) == 1 else None
    if rows is None or rows.dtype not in (torch.int32, torch.int64):
        return None
    return _embedding(weight, torch.where(rows < 0, rows + len(weight), rows))
