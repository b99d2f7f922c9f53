"""Integer and fp8 layouts with one scale for each block of the matrix, as compressed-tensors defines them.

The setting `block` is the block size as (rows, columns); blocks at the edges may be partial. The setting `activations`
is the file's description of how inputs are quantized, if they are. It is only written back on saving, because these
layouts always multiply in float.
"""

from functools import partial

import torch
from torch import Tensor

from ..packed import Packed
from .base import ROTATION, Axis, Layout, register_layout
from .codes import fp8_to_float, round_up
from .rotation import rotate
from .scales import ScaleSpec


def pack_bits(values: Tensor, bits: int) -> Tensor:
    """Pack each row's signed values into a uint8 bit stream, lowest bits first, each offset by half its range.

    Rows are padded to whole 32-bit words.
    """
    columns = values.shape[1]
    fields = (values.to(torch.int16) + (1 << bits - 1)).to(torch.uint8)
    fields = torch.nn.functional.pad(fields, (0, -columns % 32))
    if bits == 4:
        fields = fields[:, 0::2] | fields[:, 1::2] << 4
    elif bits != 8:
        stream = torch.stack([fields >> bit & 1 for bit in range(bits)], dim=-1).reshape(len(fields), -1, 8)
        fields = sum((stream[..., bit] << bit for bit in range(1, 8)), start=stream[..., 0])
    # Flatten first, because a dimension of size 1 may keep a stride that forbids a view as 32-bit words.
    return fields[:, : round_up(columns * bits, 32) // 8].flatten().contiguous().view(len(fields), -1)


def unpack_bits(data: Tensor, bits: int, columns: int) -> Tensor:
    """The inverse of `pack_bits`, as int8."""
    if bits == 4:
        data = torch.stack((data & 15, data >> 4), dim=-1).flatten(1)
    elif bits != 8:
        stream = torch.stack([data >> bit & 1 for bit in range(8)], dim=-1).flatten(1)
        stream = stream[:, : columns * bits].reshape(len(data), columns, bits)
        data = sum((stream[..., bit] << bit for bit in range(1, bits)), start=stream[..., 0])
    return (data[:, :columns] - (1 << bits - 1)).view(torch.int8)


def scale_blocks(values: Tensor, weight: Packed) -> Tensor:
    """Compute `(values - zero) * scale` in place. With `g_idx`, column j belongs to group `g_idx[j]`."""
    (height, width), (rows, columns), parts = weight.settings["block"], values.shape, weight.parts
    for name, apply in (("zero", Tensor.sub_), ("scale", Tensor.mul_)):
        if name not in parts:
            continue
        part = parts[name].float()
        if height > 1 and len(part) > 1:
            part = part.repeat_interleave(height, 0)[:rows]
        if "g_idx" in parts:
            apply(values, part.index_select(1, parts["g_idx"]))
        elif columns % width:
            apply(values, part.repeat_interleave(width, 1)[:, :columns])
        else:
            apply(values.unflatten(1, (-1, width)), part.unsqueeze(-1))
    return values


def _integer(weight: Packed) -> Tensor:
    return scale_blocks(unpack_bits(weight.codes, weight.settings["bits"], weight.shape[1]).float(), weight)


def _fp8(weight: Packed) -> Tensor:
    return scale_blocks(fp8_to_float(weight.codes, weight.settings["kind"]), weight)


def _int8(weight: Packed) -> Tensor:
    """The codes are plain int8 [O, I], without the offset that `pack_bits` adds."""
    return rotate(scale_blocks(weight.codes.float(), weight), weight.settings[ROTATION])


def _scales(weight: Packed) -> dict[str, ScaleSpec]:
    counts = (-(-side // block) for side, block in zip(weight.shape, weight.settings["block"], strict=True))
    return {"scale": ScaleSpec(tuple(counts), "float")}


_layout = partial(
    Layout,
    by_row=True,
    scales=_scales,
    axis=lambda weight, part: Axis(rows=weight.settings["block"][0]),
    shared_parts=("g_idx", "input_zero_point"),
    input_scales=("input_scale",),
)
AFFINE = register_layout(_layout("grouped_int", _integer, label="int{bits}, blocks of {block}"))
BLOCK_FP8 = register_layout(_layout("block_fp8", _fp8, is_fp8=lambda weight: True, label="fp8, blocks of {block}"))
BLOCK_INT8 = register_layout(_layout("block_int8", _int8, label="int8, blocks of {block}", is_rotated=True))
