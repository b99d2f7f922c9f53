"""An integer matmul through oneDNN, for an x86 CPU without VNNI.

AVX2 multiplies unsigned by signed bytes and adds each pair of products in 16 bits. That sum saturates unless one
operand has only 7 bits. Here the activations have 7 bits, so that the weights keep all of their precision.
"""

import functools

import torch
from torch import Tensor

from ..errors import first_line

INPUT_BITS = 7
_ZERO_POINT = 1 << INPUT_BITS - 1


def seven_bit_product(x: Tensor, codes: Tensor) -> Tensor:
    """Compute `x @ codes.T` for int8 matrices, as float32. The values of `x` must lie between -64 and 63."""
    # oneDNN is fast only for an unsigned input. Its prepacked weight is not cached, as that would double the memory.
    unsigned = (x + _ZERO_POINT).view(torch.uint8)
    packed = torch.ops.onednn.qlinear_prepack(codes, list(x.shape))
    scale, zero_point = x.new_ones(1, dtype=torch.float32), x.new_zeros(1, dtype=torch.int64)
    return torch.ops.onednn.qlinear_pointwise(
        unsigned, 1.0, _ZERO_POINT, packed, scale, zero_point, None, 1.0, 0, torch.float32, "none", [], ""
    )


@functools.cache
def missing_onednn() -> str | None:
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return "an x86 CPU with AVX2"
    ones = torch.ones(16, 64, dtype=torch.int8, device="cpu")
    try:
        seven_bit_product(ones, ones)
    except (AttributeError, RuntimeError) as error:
        return f"a PyTorch build with oneDNN's integer matrix multiplication ({first_line(error)})"
    return None
