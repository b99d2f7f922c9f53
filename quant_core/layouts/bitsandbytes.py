"""The layouts of bitsandbytes."""

from dataclasses import replace

import torch
from torch import Tensor

from ..packed import Packed
from .base import Layout, register_layout
from .codes import nibbles_to_float
from .scales import ScaleSpec

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)


def _scale_runs(values: Tensor, scales: Tensor, run: int) -> Tensor:
    """Scale a flat tensor in runs, the last of which may be short."""
    count = len(values)
    if count % run:
        values = torch.nn.functional.pad(values, (0, -count % run))
    return values.view(-1, run).mul_(scales.unsqueeze(1)).flatten()[:count]


def block_scales(weight: Packed) -> Tensor:
    """With double quantization `absmax` holds indices into `nested_quant_map`, scaled and shifted in turn."""
    parts = weight.parts
    if "nested_absmax" not in parts:
        return parts["absmax"]
    scales = parts["nested_quant_map"].index_select(0, parts["absmax"].int())
    return _scale_runs(scales, parts["nested_absmax"], weight.settings["nested_blocksize"]) + parts["offset"]


def _four_bit(weight: Packed) -> Tensor:
    """Indices into `quant_map`, high half first, over the flattened matrix; `absmax` per block."""
    rows, columns = weight.shape
    values = nibbles_to_float(weight.codes.flatten(), weight.parts["quant_map"], high_first=True)[: rows * columns]
    return _scale_runs(values, block_scales(weight), weight.settings["blocksize"]).view(rows, columns)


def _llm_int8(weight: Packed) -> Tensor:
    """Codes int8 [O, I]; `absmax` [O]."""
    return weight.codes.float().mul_(weight.parts["absmax"].unsqueeze(1)).mul_(1 / 127)


def _split(weight: Packed, rows: int) -> list[Packed]:
    """The blocks run across rows, and the nested scales across blocks."""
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
