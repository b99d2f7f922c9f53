"""Round-to-nearest quantization under scales that are already chosen."""

from dataclasses import replace

import torch
from torch import Tensor

from ..layouts.affine import AFFINE, pack_bits, scale_blocks
from ..packed import Packed
from .four_over_six import e2m1_codes, nearest_e2m1


def round_blocks(values: Tensor, weight: Packed) -> Tensor:
    """Return the codes for `values` under the scales and zero points of an affine or block fp8 weight."""

    def spread(part: Tensor) -> Tensor:
        order = {name: part for name, part in weight.parts.items() if name == "g_idx"}
        return scale_blocks(
            torch.ones_like(values, dtype=torch.float32), replace(weight, parts={"scale": part, **order})
        )

    # Divide in the weight's own dtype, as compressed-tensors does, so that a value near a tie rounds the same way.
    dtype = torch.promote_types(values.dtype, weight.parts["scale"].dtype)
    scaled = (values.to(dtype) / spread(weight.parts["scale"]).to(dtype)).nan_to_num_(0)
    if weight.layout != AFFINE:
        return scaled.clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    if "zero" in weight.parts:
        scaled += spread(weight.parts["zero"]).to(dtype)
    bits = weight.settings["bits"]
    return pack_bits(scaled.clamp_(-(1 << bits - 1), (1 << bits - 1) - 1).round_(), bits)


def round_microscaled(values: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Return e4m3 values, or E2M1 codes one per byte, under a scale for each block of columns."""
    blocks = (values.float().unflatten(1, (scales.shape[1], -1)) / scales.unsqueeze(-1)).nan_to_num_(0)
    if bits == 8:
        return blocks.clamp_(-448, 448).flatten(1).to(torch.float8_e4m3fn)
    if bits != 4:
        raise ValueError(f"it has {bits}-bit floats, which Quant Core does not read")
    return e2m1_codes(nearest_e2m1(blocks.abs()), blocks)
