"""The quantized matmul as a custom torch operator, which is opaque to torch.compile and has an input gradient."""

from typing import Any

import torch
from torch import Tensor

from ..layouts import decode
from ..tensor import assemble, is_packed, unwrap
from .choice import multiply


@torch.library.custom_op("quant_core::linear", mutates_args=())
def _operator(
    x: Tensor, codes: Tensor, parts: list[Tensor], bias: Tensor | None, spec: str, weight_only: bool
) -> Tensor:
    return multiply(x, assemble(codes, parts, spec, x.dtype), bias, weight_only).contiguous()


@_operator.register_fake
def _shape(x: Tensor, codes: Tensor, parts: list[Tensor], bias: Tensor | None, spec: str, weight_only: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], assemble(codes, parts, spec, x.dtype).shape[0]))


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # save_for_backward cannot be used, because it refuses weights that were made in inference mode.
    x, codes, parts, _, spec, _ = inputs
    ctx.weight = assemble(codes, parts, spec, x.dtype)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """Use the straight-through estimator for the quantization of the activations."""
    for_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if ctx.needs_input_grad[3] else None
    return gradient @ decode(ctx.weight, gradient.dtype), None, [None] * len(ctx.weight.parts), for_bias, None, None


_operator.register_autograd(_backward, setup_context=_save_weight)


def linear(x: Tensor, weight: Any, bias: Tensor | None = None, weight_only: bool = False) -> Tensor:
    """Like `torch.nn.functional.linear`, for a float weight or any `QuantizedTensor`."""
    if not is_packed(weight):
        return torch.nn.functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    if torch.compiler.is_compiling() or (torch.is_grad_enabled() and x.requires_grad):
        return _operator(x, weight._qdata, weight._params.parts(), bias, weight._params.spec, weight_only)
    with torch.no_grad():
        return multiply(x, unwrap(weight), bias, weight_only)
