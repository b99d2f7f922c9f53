"""An integer kernel for torchao's 8da4w on a CPU with VNNI. torchao itself only emulates 8da4w in float."""

import torch
from torch import Tensor

from ..layouts.codes import unpack_int4
from ..layouts.integer import GROUPED_INT4
from ..packed import Packed
from .choice import NATIVE, Kernel, register_kernel
from .decoded import in_slabs
from .integer import missing_vnni

_TOKENS, _ROWS = 1024, 512
"""A tile of the output of this size stays in the cache while every group is added to it."""
_ROUNDED_TOKENS = 64
_SMALLEST_GROUP = 32


def _round_tokens(x: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the codes by group, the scales and the zero points, as torchao's `per_token_dynamic_quant` does.

    An extra token of all ones is appended. Its output is the sum of each weight row, which the zero points multiply.
    """
    codes = torch.ones(groups, len(x) + 1, x.shape[1] // groups, dtype=torch.int8, device=x.device)
    low, high = x.amin(-1, keepdim=True).float().clamp(max=0), x.amax(-1, keepdim=True).float().clamp(min=0)
    scales = ((high - low) / 255).clamp(min=torch.finfo(torch.float32).eps)
    zeros = (-128 - (low / scales).round()).clamp(-128, 127)
    pieces = (tensor.split(_ROUNDED_TOKENS) for tensor in (x, 1 / scales, zeros, codes[:, :-1].transpose(0, 1)))
    for rows, inverse, zero, target in zip(*pieces, strict=True):
        target.copy_((rows * inverse).round_().add_(zero).clamp_(-128, 127).unflatten(1, (groups, -1)))
    return codes, scales, zeros


def _add_groups(total: Tensor, tokens: Tensor, codes: Tensor, scales: Tensor) -> None:
    sums, floats = torch.empty_like(total, dtype=torch.int32), torch.empty_like(total)
    for left, right, scale in zip(tokens, codes, scales, strict=True):
        total.addcmul_(floats.copy_(torch._int_mm(left, right.t(), out=sums)), scale)


def _product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    groups = weight.parts["scale"].shape[1]
    tokens, token_scales, zeros = _round_tokens(x, groups)
    output, tiles = x.new_empty(len(x), weight.shape[0]), -(-len(x) // _TOKENS)
    for start in range(0, weight.shape[0], _ROWS):
        rows = slice(start, start + _ROWS)
        codes = unpack_int4(weight.codes[rows]).unflatten(1, (groups, -1)).transpose(0, 1).contiguous()
        scales = weight.parts["scale"][rows].float().t().contiguous()
        total = scales.new_zeros(len(x) + 1, scales.shape[1])
        for tile, part in zip(total.tensor_split(tiles), tokens.tensor_split(tiles, dim=1), strict=True):
            _add_groups(tile, part, codes, scales)
        result = total[:-1].addcmul_(zeros, total[-1].clone(), value=-1).mul_(token_scales)
        output[:, rows] = result if bias is None else result.add_(bias[rows])
    return output


def _applies(weight: Packed, device: torch.device) -> bool:
    return in_slabs(weight, device) and weight.shape[1] // weight.parts["scale"].shape[1] >= _SMALLEST_GROUP


register_kernel(
    GROUPED_INT4,
    Kernel(
        "grouped integer product", _product, _applies, lambda device: missing_vnni(), rounds_input=True, priority=NATIVE
    ),
)
