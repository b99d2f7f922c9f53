"""Undo the changes that llama.cpp's converter makes to the linear attention (Gated DeltaNet) of Qwen3.5.

Several value heads share one key head. The original model groups the value heads by key head. llama.cpp interleaves
them: the first value head of every key head, then the second, and so on.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..dialects.gguf_blocks import from_blocks
from ..layouts import decode
from ..support.libraries import require

_BY_HEAD = ("in_proj_z", "in_proj_a", "in_proj_b", "A_log", "dt_bias")
_AFTER_KEYS = ("in_proj_qkv", "conv1d")


def _grouped(values: Tensor, dim: int, key_heads: int, value_heads: int) -> Tensor:
    tiled = values.unflatten(dim, (value_heads // key_heads, key_heads, -1))
    return tiled.transpose(dim, dim + 1).flatten(dim, dim + 2)


def _regroup_output(tensors: dict[str, Tensor], layer: str, key_heads: int, value_heads: int) -> None:
    """Reorder the output projection, whose heads are columns. It is dequantized if a GGUF block spans two heads."""
    key = f"{layer}.weight_blocks"
    if key in tensors:
        marker, gguf = json.loads(bytes(tensors[f"{layer}.weight_gguf"].tolist())), require("gguf")
        rows, columns = marker["shape"]
        if columns // value_heads % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[marker["type"]]][0]:
            del tensors[f"{layer}.weight_gguf"]
            blocks = from_blocks(tensors.pop(key), marker["type"], (rows, columns))
            tensors[f"{layer}.weight"] = decode(blocks, torch.float16)
    key = key if key in tensors else f"{layer}.weight"
    tensors[key] = _grouped(tensors[key], 1, key_heads, value_heads)


def restored(tensors: dict[str, Tensor], setting: Callable[[str], Any]) -> dict[str, Tensor]:
    """Restore tensors that already have ComfyUI's names. A quantized matrix has one row of bytes for each row."""
    key_heads, value_heads, key_width = (
        setting(f"ssm.{name}") for name in ("group_count", "time_step_rank", "state_size")
    )
    if not (key_heads and value_heads and key_width) or value_heads % key_heads:
        raise ValueError("its metadata lacks the numbers of heads in its linear attention")
    tensors = dict(tensors)
    for key, value in list(tensors.items()):
        block, _, rest = key.partition(".linear_attn.")
        name, _, part = rest.partition(".")
        if part not in ("", "weight", "weight_blocks"):
            continue
        if name == "A_log":
            value = tensors[key] = (-value.float()).log()
        elif name == "conv1d":
            value = tensors[key] = value.reshape(len(value), 1, -1)
        if key_heads == value_heads:
            continue
        if name == "out_proj":
            _regroup_output(tensors, f"{block}.linear_attn.out_proj", key_heads, value_heads)
        elif name in (*_BY_HEAD, *_AFTER_KEYS):
            start = 2 * key_heads * key_width if name in _AFTER_KEYS else 0
            tensors[key] = torch.cat((value[:start], _grouped(value[start:], 0, key_heads, value_heads)))
    return tensors
