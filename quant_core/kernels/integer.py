"""Integer matmul kernels in plain torch, for the CPU. They follow the steps of comfy-kitchen's reference code."""

import functools
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..layouts import ROTATION
from ..layouts.codes import unpack_int4
from ..layouts.integer import INT8, ROTATED_INT4
from ..layouts.narrow_int8 import NARROW_INT8, as_int8
from ..packed import Packed
from .activations import CACHED_VALUES, round_tokens
from .choice import SUBSTITUTE, Kernel, register_kernel
from .decoded import slab_rows
from .onednn import INPUT_BITS, missing_onednn, seven_bit_product
from .two_parts import SUFFIX, in_two_parts

Product = Callable[[Tensor, Tensor], Tensor]
_ONEDNN_WEIGHTS, _ONEDNN_TOKENS = 1 << 20, 32
"""With fewer weights, or at most this many tokens, prepacking the weight for oneDNN takes the time that it saves."""


def integer_product(x: Tensor, codes: Tensor) -> Tensor:
    return torch._int_mm(x, codes.t())


def float_product(x: Tensor, codes: Tensor) -> Tensor:
    """Compute the integer matmul in float32, which is exact up to 2^24. The weight is widened one slab at a time."""
    x = x.float()
    output = x.new_empty(len(x), len(codes))
    rows = max(1, (CACHED_VALUES if len(x) <= 16 else 1 << 22) // codes.shape[1])
    slab = x.new_empty(min(rows, len(codes)), codes.shape[1])
    for part, target in zip(codes.split(rows), output.split(rows, dim=1), strict=True):
        torch.mm(x, slab[: len(part)].copy_(part).t(), out=target)
    return output


class FloatSums(TorchDispatchMode):
    """Redirects a library's integer matmuls to `float_product`, which is thirty times faster on a CPU without VNNI."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten._int_mm.default:
            return float_product(args[0], args[1].t()).int()
        return function(*args, **(kwargs or {}))


@functools.cache
def missing_vnni() -> str | None:
    """Check for VNNI. Without it, torch's integer matmul is either a slow loop or saturates at 16 bits."""
    vnni = torch.cpu._is_vnni_supported()
    if vnni and torch.backends.cpu.get_cpu_capability() != "AVX512":
        return "the CPU's VNNI, which ATEN_CPU_CAPABILITY has turned off"
    extremes = torch.full((64, 512), 127, dtype=torch.int8, device="cpu")
    try:
        exact = bool((integer_product(extremes, extremes) == 127 * 127 * 512).all())
    except Exception:
        return None  # The real call will fail in the same way, and will be reported with its error.

    def seconds(product: Product) -> float:
        return min(timeit.repeat(lambda: product(extremes, extremes), number=1, repeat=5))

    # Some CPUs have other integer instructions, so time it. The slow loop takes thirty times as long, far beyond noise.
    fast = vnni or seconds(integer_product) < seconds(float_product)
    return None if exact and fast else "a CPU with integer matrix instructions (VNNI)"


def int8_codes(weight: Packed) -> Tensor:
    if weight.layout == INT8:
        return weight.codes
    if weight.layout == NARROW_INT8:
        return as_int8(weight).codes
    codes, rows = weight.codes.new_empty(weight.shape, dtype=torch.int8), slab_rows(weight)
    for slab, target in zip(weight.codes.split(rows), codes.split(rows), strict=True):
        target.copy_(unpack_int4(slab))
    return codes


def _run(product: Product, bits: int, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    dtype = torch.float32 if x.dtype == torch.float16 else x.dtype  # The Hadamard rotation can overflow float16.
    codes, scales = int8_codes(weight), weight.parts["scale"].reshape(1, -1)
    tokens, token_scales = round_tokens(x.to(dtype), weight.settings[ROTATION], bits)
    sums = product(tokens, codes)
    # The result overwrites the sums if their sizes agree, because fresh memory costs as much as the arithmetic.
    output = sums.view(x.dtype) if x.dtype == torch.float32 else torch.empty_like(sums, dtype=x.dtype)
    step = max(1, CACHED_VALUES // sums.shape[1])
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        if bits == 4:
            values = sums[rows].to(dtype).mul_(token_scales[rows].to(dtype))
            target = torch.mul(values, scales.to(dtype), out=output[rows])
        else:
            values = sums[rows].view(torch.float32).copy_(sums[rows])
            target = torch.mul(values, token_scales[rows] * scales, out=output[rows])
        if bias is not None:
            target += bias
    return output


def _by_onednn(bits: int, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    if len(x) <= _ONEDNN_TOKENS:
        return _run(float_product, bits, x, weight, bias)
    return _run(seven_bit_product, min(bits, INPUT_BITS), x, weight, bias)


def _suits_onednn(weight: Packed, device: torch.device) -> bool:
    return device.type == "cpu" and weight.shape[0] * weight.shape[1] >= _ONEDNN_WEIGHTS


def _on_a_cpu(weight: Packed, device: torch.device) -> bool:
    return device.type == "cpu"


def _unrounded(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    return in_two_parts(
        functools.partial(_run, float_product if missing_vnni() else integer_product, 8), x, weight, bias
    )


def _unrounded_on_a_cpu(weight: Packed, device: torch.device) -> bool:
    return device.type == "cpu" and bool(weight.settings.get("full_precision"))


for _layout in (INT8, NARROW_INT8):
    register_kernel(_layout, Kernel("integer product" + SUFFIX, _unrounded, _unrounded_on_a_cpu, priority=SUBSTITUTE))

for _layout, _bits in ((INT8, 8), (NARROW_INT8, 8), (ROTATED_INT4, 4)):
    _kernel = functools.partial(Kernel, applies=_on_a_cpu, rounds_input=True, priority=SUBSTITUTE)
    _exact, _emulated = (functools.partial(_run, product, _bits) for product in (integer_product, float_product))
    register_kernel(_layout, _kernel("integer product", _exact, missing_support=lambda device: missing_vnni()))
    register_kernel(
        _layout,
        _kernel(
            "oneDNN integer product" if _bits <= INPUT_BITS else f"oneDNN integer product of {INPUT_BITS}-bit inputs",
            functools.partial(_by_onednn, _bits),
            applies=_suits_onednn,
            missing_support=lambda device: missing_onednn(),
        ),
    )
    register_kernel(_layout, _kernel("float product of the codes", _emulated, emulates=True))
