"""Integer products in torch: for the CPU. A GPU has comfy-kitchen's, or decodes.

Each step rounds as comfy-kitchen's reference path does, so a file gives the same picture with and without this pack.
"""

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
from ..layouts.rotation import rotate
from ..layouts.slabs import slabs
from ..packed import Packed
from .choice import STAND_IN, Kernel, register_kernel
from .decoded import slab_rows
from .two_parts import SUFFIX, in_two_parts

Product = Callable[[Tensor, Tensor], Tensor]
_CACHED_VALUES = 1 << 17


def integer_product(x: Tensor, codes: Tensor) -> Tensor:
    return torch._int_mm(x, codes.t())


def float_product(x: Tensor, codes: Tensor) -> Tensor:
    """The same sums in float32, which holds integers exactly up to 2^24. Widens a slab of the weight at a time."""
    x = x.float()
    output = x.new_empty(len(x), len(codes))
    rows = max(1, (_CACHED_VALUES * 2 if len(x) <= 16 else 1 << 22) // codes.shape[1])
    slab = x.new_empty(min(rows, len(codes)), codes.shape[1])
    for part, target in zip(codes.split(rows), output.split(rows, dim=1), strict=True):
        torch.mm(x, slab[: len(part)].copy_(part).t(), out=target)
    return output


class FloatSums(TorchDispatchMode):
    """Makes a library's integer products as `float_product`, which is thirty times faster on a CPU without VNNI."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten._int_mm.default:
            return float_product(args[0], args[1].t()).int()
        return function(*args, **(kwargs or {}))


@functools.cache
def missing_vnni() -> str | None:
    """Without VNNI, torch's integer product is either a plain loop or saturates at 16 bits."""
    extremes = torch.full((64, 512), 127, dtype=torch.int8, device="cpu")
    try:
        exact = bool((integer_product(extremes, extremes) == 127 * 127 * 512).all())
    except Exception:
        return None  # The real call fails the same way, and is reported with its error.

    def seconds(product: Product) -> float:
        return min(timeit.repeat(lambda: product(extremes, extremes), number=1, repeat=5))

    # Both products give the same numbers, so the timing can only affect speed.
    vnni = getattr(torch.cpu, "_is_vnni_supported", lambda: False)()
    fast = vnni or seconds(integer_product) < seconds(float_product)
    return None if exact and fast else "a CPU with integer matrix instructions (VNNI)"


def _slab_rows(matrix: Tensor) -> int:
    """Elementwise passes over a slab of this many rows stay in the CPU's cache."""
    return max(1, _CACHED_VALUES * 2 // matrix.shape[1])


def _round_rows(x: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    codes = torch.empty(x.shape, dtype=torch.int8, device=x.device)
    scales = []
    for rows, target in zip(x.split(_slab_rows(x)), codes.split(_slab_rows(x)), strict=True):
        work = rows.abs()
        largest = work.amax(-1, keepdim=True)
        scale = (largest.float() / 127).clamp_(min=1e-30) if bits == 8 else largest.clamp(min=1e-10) / 7
        low, high = (-128, 127) if bits == 8 else (-7, 7)
        target.copy_(torch.div(rows, scale.to(x.dtype), out=work).round_().clamp_(low, high))
        scales.append(scale.float())
    return codes, torch.cat(scales)


def _int8_codes(weight: Packed) -> Tensor:
    if weight.layout == INT8:
        return weight.codes
    if weight.layout == NARROW_INT8:
        return as_int8(weight).codes
    codes = weight.codes.new_empty(weight.shape, dtype=torch.int8)
    pieces = slabs(weight, slab_rows(weight))
    for slab, target in zip(pieces, codes.split([slab.shape[0] for slab in pieces]), strict=True):
        target.copy_(unpack_int4(slab.codes))
    return codes


def _run(product: Product, bits: int, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    dtype = x.dtype
    if dtype == torch.float16:  # The rotation can take large values past its range.
        x = x.float()
    codes, row_scales = _round_rows(rotate(x, weight.settings[ROTATION]), bits)
    sums = product(codes, _int8_codes(weight))
    column_scales = weight.parts["scale"].reshape(1, -1)
    # The result overwrites the sums where their sizes agree: fresh pages cost as much as the arithmetic.
    output = sums.view(dtype) if dtype == torch.float32 else torch.empty_like(sums, dtype=dtype)
    step = _slab_rows(sums)
    for rows, scales, target in zip(sums.split(step), row_scales.split(step), output.split(step), strict=True):
        if bits == 8:
            torch.mul(rows.float(), scales * column_scales, out=target)
        else:
            torch.mul(rows.to(x.dtype) * scales.to(x.dtype), column_scales.to(x.dtype), out=target)
        if bias is not None:
            target += bias
    return output


def _on_a_cpu(weight: Packed, device: torch.device) -> bool:
    return device.type == "cpu"


def _unrounded(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    return in_two_parts(
        functools.partial(_run, float_product if missing_vnni() else integer_product, 8), x, weight, bias
    )


def _unrounded_on_a_cpu(weight: Packed, device: torch.device) -> bool:
    return device.type == "cpu" and bool(weight.settings.get("full_precision"))


for _layout in (INT8, NARROW_INT8):
    register_kernel(_layout, Kernel("integer product" + SUFFIX, _unrounded, _unrounded_on_a_cpu, priority=STAND_IN))

for _layout, _bits in ((INT8, 8), (NARROW_INT8, 8), (ROTATED_INT4, 4)):
    _kernel = functools.partial(Kernel, applies=_on_a_cpu, rounds_input=True, priority=STAND_IN)
    _exact, _emulated = (functools.partial(_run, product, _bits) for product in (integer_product, float_product))
    register_kernel(_layout, _kernel("integer product", _exact, missing_support=lambda device: missing_vnni()))
    register_kernel(_layout, _kernel("float product of the codes", _emulated, emulates=True))
