"""The layouts of bitsandbytes: NF4 and FP4 in blocks, and LLM.int8."""

from dataclasses import replace

import torch
from torch import Tensor

from ..packed import Packed
from .base import Layout, register_layout
from .codes import nibbles_to_float
from .scales import ScaleSpec

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)


def _scale_blocks(values: Tensor, scales: Tensor, block_size: int) -> Tensor:
    """Multiply each block of a flat tensor by its scale. The last block may be short."""
    count = len(values)
    if count % block_size:
        values = torch.nn.functional.pad(values, (0, -count % block_size))
    return values.view(-1, block_size).mul_(scales.unsqueeze(1)).flatten()[:count]


def block_scales(weight: Packed) -> Tensor:
    """Return each block's float scale. With double quantization, `absmax` is itself quantized and is decoded here."""
    parts = weight.parts
    if "nested_absmax" not in parts:
        return parts["absmax"]
    scales = parts["nested_quant_map"].index_select(0, parts["absmax"].int())
    return _scale_blocks(scales, parts["nested_absmax"], weight.settings["nested_blocksize"]) + parts["offset"]


def _four_bit(weight: Packed) -> Tensor:
    """The codes index `quant_map`, high nibble first, over the flattened matrix. `absmax` has a scale per block."""
    rows, columns = weight.shape
    values = nibbles_to_float(weight.codes.flatten(), weight.parts["quant_map"], high_first=True)[: rows * columns]
    return _scale_blocks(values, block_scales(weight), weight.settings["blocksize"]).view(rows, columns)


def _llm_int8(weight: Packed) -> Tensor:
    """Codes int8 [O, I]; `absmax` [O]."""
    return weight.codes.float().mul_(weight.parts["absmax"].unsqueeze(1)).mul_(1 / 127)


def _split(weight: Packed, rows: int) -> list[Packed]:
    """Split by rows. Blocks span rows and nested scales span blocks, so the slabs get plain float scales."""
    (total, columns), block = weight.shape, weight.settings["blocksize"]
    if rows * columns % block:
        return [weight]
    scales, pieces = block_scales(weight).split(rows * columns // block), weight.codes.split(rows * columns // 2)
    table = {"quant_map": weight.parts["quant_map"]}
    return [
        replace(weight, shape=(min(rows, total - start), columns), codes=codes, parts={"absmax": absmax, **table})
        for start, codes, absmax in zip(range(0, total, rows), pieces, scales, strict=True)
    ]


def _scales(weight: Packed) -> dict[str, ScaleSpec]:
    blocks = -(-weight.shape[0] * weight.shape[1] // weight.settings["blocksize"])
    if "nested_blocksize" not in weight.settings:
        return {"quant_map": ScaleSpec((16,)), "absmax": ScaleSpec((blocks,))}
    nested = ScaleSpec((-(-blocks // weight.settings["nested_blocksize"]),))
    return {"quant_map": ScaleSpec((16,)), "nested_absmax": nested, "nested_quant_map": ScaleSpec((256,))}


BNB_4BIT = register_layout(
    Layout(
        "bitsandbytes_4bit",
        _four_bit,
        label="bitsandbytes {quant_type}",
        split=_split,
        scales=_scales,
    )
)
BNB_INT8 = register_layout(
    Layout(
        "bitsandbytes_int8",
        _llm_int8,
        by_row=True,
        label="LLM.int8",
        scales=lambda weight: {"absmax": ScaleSpec(weight.shape[:1])},
    )
)
