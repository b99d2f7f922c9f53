"""A kernel on torch's own integer matmul, for a GPU on which comfy-kitchen has no compiled kernel.

Quantizing the activations and scaling the sums take several passes here, so whether this is faster than dequantizing
depends on the GPU. It therefore runs only after it has been timed as faster.
"""

import functools

import torch
from torch import Tensor

from ..errors import first_line
from ..layouts import ROTATION
from ..layouts.integer import INT8, ROTATED_INT4
from ..layouts.narrow_int8 import NARROW_INT8
from ..packed import Packed
from ..support.devices import is_out_of_memory
from .activations import round_tokens
from .choice import SUBSTITUTE, Kernel, register_kernel
from .decoded import spare_bytes
from .integer import int8_codes, integer_product

_ALIGNMENT = 32
"""Sizes must be multiples of this: cuBLAS refuses 16 tokens or fewer, and some other output counts on an RTX 20."""
_INPUT_BYTES, _OUTPUT_BYTES = 16, 8
"""The most bytes of temporaries that a slab of tokens takes for each input value and for each output value."""


def _multiply_slab(bits: int, x: Tensor, weight: Packed, codes: Tensor, bias: Tensor | None, output: Tensor) -> None:
    tokens, token_scales = round_tokens(x.float(), weight.settings[ROTATION], bits)
    if padding := -len(x) % _ALIGNMENT:
        tokens = torch.nn.functional.pad(tokens, (0, 0, 0, padding))
    sums, scales = integer_product(tokens, codes)[: len(x)] * token_scales, weight.parts["scale"].reshape(1, -1)
    if bias is None:
        torch.mul(sums, scales, out=output)
    else:
        torch.addcmul(bias, sums, scales, out=output)


def _product(bits: int, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    rows, columns = weight.shape
    codes = int8_codes(weight)
    spare = spare_bytes(x, weight) - (0 if weight.layout == INT8 else codes.nbytes)
    step = max(1, spare // (_INPUT_BYTES * columns + _OUTPUT_BYTES * rows) // _ALIGNMENT) * _ALIGNMENT
    output = x.new_empty(len(x), rows)
    for slab, target in zip(x.split(step), output.split(step), strict=True):
        _multiply_slab(bits, slab, weight, codes, bias, target)
    return output


def _applies(weight: Packed, device: torch.device) -> bool:
    return device.type != "cpu" and weight.shape[0] % _ALIGNMENT == 0 and weight.shape[1] % 8 == 0


@functools.cache
def _missing_product(device: torch.device) -> str | None:
    try:
        ones = torch.ones(_ALIGNMENT, _ALIGNMENT, dtype=torch.int8, device=device)
        integer_product(ones, ones)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            return f"a device on which PyTorch supports int8 matrix multiplication ({first_line(error)})"
    return None


for _layout, _bits in ((INT8, 8), (NARROW_INT8, 8), (ROTATED_INT4, 4)):
    register_kernel(
        _layout,
        Kernel(
            "torch integer product" if _layout == INT8 else "expand to int8, then torch's integer product",
            functools.partial(_product, _bits),
            _applies,
            _missing_product,
            rounds_input=True,
            emulates=_layout != INT8,
            priority=SUBSTITUTE,
            must_win_timing=True,
        ),
    )
