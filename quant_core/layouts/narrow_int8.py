"""The layout of W3A8 to W6A8: comfy-kitchen's 3 to 6 bit codes, which expand to a Hadamard-rotated int8 weight.

A code is an index into `codebook` or, without one, an integer offset by half its range. Its value times its
`group_scale` (e4m3 or float32) is rounded to int8. `scale` [O] and the rotation then apply as in the int8 layout.

A row holds one or two bit planes, with the codes' low bits first. Within a byte, the first column has the lowest bits.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..packed import Packed
from .base import LAYOUTS, PRE_SCALE, Axis, ComfyFormat, Layout, has_pre_scale, register_layout
from .codes import byte_values, fp8_to_float, scale_groups, table_for
from .integer import INT8
from .scales import ScaleSpec

PLANES = {3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2)}
"""Maps a code's width in bits to the number of its bits in each bit plane."""
CODEBOOK_BITS = (3, 4)
GROUP_SIZE, FAST_ROTATION = 16, 256
"""The group size and Hadamard rotation size that comfy-kitchen's compiled kernels require."""
_CPU_VALUES, _GPU_VALUES = 3 << 18, 1 << 22
"""How many weights are expanded at a time. This keeps the temporaries in a CPU's cache, and limits VRAM on a GPU."""
_INTEGERS = {16: torch.int16, 32: torch.int32, 64: torch.int64}
_EACH_BYTE = 0x0101010101010101


def _repeated(pattern: int, period: int, bits: int) -> int:
    return sum(pattern << shift for shift in range(0, bits, period))


def _spread(plane: Tensor, width: int, slot: int) -> Tensor:
    """Widen each field of `width` bits to `slot` bits. Each step shifts the upper half of every run of fields."""
    if width == slot:
        return plane
    fields = 8 // width
    bits = fields * slot
    wide = plane.to(_INTEGERS[bits], memory_format=torch.contiguous_format)
    while fields := fields // 2:
        wide |= wide << fields * (slot - width)
        wide &= _repeated((1 << fields * width) - 1, fields * slot, bits)
    return wide.view(torch.uint8)


def _codes(data: Tensor, bits: int, slot: int) -> Tensor:
    """Unpack stored rows to uint8 codes: one per byte if `slot` is 8, and two per byte if `slot` is 4."""
    widths, data = PLANES[bits], data.view(torch.uint8)
    if len(widths) == 1:
        return _spread(data, bits, slot)
    planes = data.split_with_sizes([data.shape[1] * width // bits for width in widths], dim=1)
    low, high = (_spread(plane, width, slot) for plane, width in zip(planes, widths, strict=True))
    return low.add_(high, alpha=1 << widths[0])


def pack_planes(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 codes [O, I] into bit planes."""
    planes = []
    for width in PLANES[bits]:
        plane, codes, step = codes & (1 << width) - 1, codes >> width, width
        while step < 8:
            plane, step = plane[:, 0::2] | plane[:, 1::2] << step, 2 * step
        planes.append(plane)
    return torch.cat(planes, dim=1).view(torch.int8)


def whole_levels(bits: int, device: torch.device) -> Tensor:
    """Return the integer value of each code, for the widths that have no codebook."""
    return torch.arange(-(1 << bits - 1), 1 << bits - 1, dtype=torch.float32, device=device)


def int8_levels(levels: Tensor) -> Tensor:
    """Return a float32 table [256, codes] of the int8 value that each code expands to under each e4m3 scale."""
    scales = table_for(levels, byte_values("e4m3"))
    return (scales[:, None] * levels).nan_to_num_(0).round_().clamp_(-127, 127)


def _by_table(weight: Packed, output: Tensor, rows: int) -> None:
    """Expand to int8 by table. One look-up, indexed by a scale's byte and a byte of two codes, gives two values."""
    parts, bits = weight.parts, weight.settings["bits"]
    levels = parts["codebook"] if "codebook" in parts else whole_levels(bits, output.device)
    values = int8_levels(torch.cat([levels] * (16 >> bits))).to(torch.int16)
    pairs = torch.add(values[:, None] & 255, values[:, :, None], alpha=256).view(1, -1)
    # The index is built in the narrowest dtype that the device has. Only the CPU is known to support uint16.
    signed, unsigned = (torch.int16, torch.uint16) if output.is_cpu else (torch.int32, torch.int32)
    low, high, index = (
        output.new_empty(rows, output.shape[1] // 2, dtype=dtype) for dtype in (signed, signed, torch.int64)
    )
    pairs, targets = pairs.expand(rows, -1), output.view(torch.int16)
    for start in range(0, len(output), rows):
        here = slice(start, start + rows)
        if (left := len(output) - start) < rows:
            low, high, index, pairs = low[:left], high[:left], index[:left], pairs[:left]
        # Multiplying copies a scale to the eight bytes of its group, several times faster than a broadcast does.
        high.copy_(parts["group_scale"][here].long().mul_(_EACH_BYTE).view(torch.uint8))
        index.copy_(low.copy_(_codes(weight.codes[here], bits, 4)).add_(high, alpha=256).view(unsigned))
        torch.gather(pairs, 1, index, out=targets[here])


def _by_arithmetic(weight: Packed, output: Tensor, rows: int) -> None:
    parts, bits = weight.parts, weight.settings["bits"]
    scales = parts["group_scale"]
    scales = fp8_to_float(scales, "e4m3") if scales.dtype == torch.uint8 else scales
    scratch = output.new_empty(rows, output.shape[1], dtype=torch.float32)
    for data, scale, target in zip(*(t.split(rows) for t in (weight.codes, scales, output)), strict=True):
        codes, values = _codes(data, bits, 8), scratch[: len(data)]
        if "codebook" in parts:
            torch.index_select(parts["codebook"], 0, codes.flatten().int(), out=values.view(-1))
        else:
            values.copy_(codes.view(torch.int8).sub_(1 << bits - 1))
        target.copy_(scale_groups(values, scale).round_().clamp_(-127, 127))


def as_int8(weight: Packed) -> Packed:
    """Expand the weight to the int8 layout."""
    (rows, columns), scales = weight.shape, weight.parts["group_scale"]
    has_standard_groups = scales.dtype == torch.uint8 and scales.shape[1] * GROUP_SIZE == columns
    expand = _by_table if has_standard_groups and weight.settings["bits"] <= 4 else _by_arithmetic
    codes = weight.codes.new_empty(rows, columns, dtype=torch.int8)
    expand(weight, codes, min(rows, max(1, (_CPU_VALUES if codes.is_cpu else _GPU_VALUES) // columns)))
    return replace(weight, layout=INT8, codes=codes, parts={"scale": weight.parts["scale"].reshape(-1, 1)})


def _decode(weight: Packed) -> Tensor:
    return LAYOUTS[INT8].decode(as_int8(weight))


def _group_scales(weight: Packed) -> list[Tensor]:
    scales = weight.parts["group_scale"]
    return [fp8_to_float(scales, "e4m3")] if scales.dtype == torch.uint8 else []


def _scales(weight: Packed) -> dict[str, ScaleSpec]:
    groups = weight.parts["group_scale"]
    return {
        "scale": ScaleSpec(weight.shape[:1]),
        "group_scale": ScaleSpec(
            (weight.shape[0], groups.shape[-1]), "e4m3" if groups.element_size() == 1 else "float32"
        ),
        "codebook": ScaleSpec((1 << weight.settings["bits"],)),
        "input_scale": ScaleSpec(),
    }


def _format(bits: int, name: str, since: tuple[int, int] | None) -> ComfyFormat:
    keys = {
        "group_scale": ("weight_s_rel", torch.float8_e4m3fn),
        "scale": ("weight_s_channel", None),
        "codebook": ("weight_codebook", None),
        PRE_SCALE: ("pre_quant_scale", None),
    }
    return ComfyFormat(
        name,
        "AsymW4A8Int8Layout",
        torch.int8,
        keys,
        {"bits": bits},
        since,
        always_rounds=True,
        is_misread=has_pre_scale,
    )


NARROW_INT8 = register_layout(
    Layout(
        "narrow_int8",
        _decode,
        byte_scales=_group_scales,
        scales=_scales,
        label="W{bits}A8",
        axis=lambda weight, part: Axis(),
        shared_parts=("codebook",),
        input_scales=("input_scale",),
        input_factors=(PRE_SCALE,),
        is_rotated=True,
        comfy_formats=(
            _format(3, "w3a8_int8", None),
            _format(4, "asym_w4a8_int8", (0, 31)),
            _format(5, "w5a8_int8", None),
            _format(6, "w6a8_int8", (0, 38)),
        ),
        changes_stock_width=True,
    )
)
