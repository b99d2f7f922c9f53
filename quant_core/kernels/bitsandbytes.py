"""Kernels that call bitsandbytes for its 4-bit and LLM.int8 layouts."""

import torch
from torch import Tensor

from ..layouts.bitsandbytes import BNB_4BIT, BNB_INT8
from ..packed import Packed
from ..support.libraries import require
from .choice import NATIVE, Kernel, register_kernel


def _four_bit(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    bnb = require("bitsandbytes")
    parts, settings = weight.parts, weight.settings
    nested = None
    if "nested_absmax" in parts:
        nested = bnb.functional.QuantState(
            parts["nested_absmax"],
            code=parts["nested_quant_map"],
            blocksize=settings["nested_blocksize"],
            dtype=torch.float32,
        )
    state = bnb.functional.QuantState(
        parts["absmax"],
        shape=torch.Size(weight.shape),
        code=parts["quant_map"],
        blocksize=settings["blocksize"],
        quant_type=settings["quant_type"],
        dtype=x.dtype,
        offset=parts.get("offset"),
        state2=nested,
    )
    return bnb.matmul_4bit(x, weight.codes, state, bias=bias)


def _whole_blocks(weight: Packed, device: torch.device) -> bool:
    """Return whether no block spans two rows. If one does, bitsandbytes silently gives wrong results on AVX-512."""
    return weight.shape[1] % weight.settings["blocksize"] == 0


def _llm_int8(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    # Call the operators behind Linear8bitLt directly, because that class keeps state and warns on every call.
    threshold = weight.settings["threshold"]
    half = x.clamp(-65504, 65504).half()
    codes, absmax, outliers = require("bitsandbytes.functional").int8_vectorwise_quant(half, threshold=threshold)
    operators, scales = torch.ops.bitsandbytes, weight.parts["absmax"]
    if threshold > 0:
        return operators.int8_mixed_scaled_mm(x, codes, weight.codes, absmax, scales, outliers, bias)[0]
    return operators.int8_scaled_mm(codes, weight.codes, absmax, scales, bias=bias, dtype=x.dtype)


register_kernel(
    BNB_4BIT, Kernel("bitsandbytes 4-bit product", _four_bit, _whole_blocks, decodes_whole=True, priority=NATIVE)
)
register_kernel(
    BNB_INT8, Kernel("bitsandbytes LLM.int8 product", _llm_int8, rounds_input=True, in_pieces=True, priority=NATIVE)
)
