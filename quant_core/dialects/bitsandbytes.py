"""The dialect of bitsandbytes' `Linear4bit` and `Linear8bitLt`."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import Unreadable
from ..layouts.bitsandbytes import BLOCK_SIZES, BNB_4BIT, BNB_INT8
from ..packed import Packed, shape_of
from ..support.limits import check_shape
from .base import UNSTATED_DTYPE, Checkpoint, Dialect, Stored, dtype_name, float_dtype, json_tensor, register_dialect

_STATE = "weight.quant_state.bitsandbytes__"
_TYPES = ("nf4", "fp4")
_STATE_WIDTH = 256
"""The JSON is padded with spaces, so that its size is known before the layer is packed."""


def _find(checkpoint: Checkpoint) -> Iterator[str]:
    for name in (*(_STATE + kind for kind in _TYPES), "SCB"):
        yield from checkpoint.layers_with(name)


def _read_int8(checkpoint: Checkpoint, prefix: str) -> Packed:
    codes = checkpoint.take_bytes(prefix + "weight").view(torch.int8)
    if prefix + "weight_format" in checkpoint.tensors and checkpoint.take(prefix + "weight_format", 1).item() != 0:
        raise Unreadable(
            "it is LLM.int8 in an old GPU-specific format, which bitsandbytes itself no longer reads",
            "Quantize the original model",
        )
    parts = {"absmax": checkpoint.take(prefix + "SCB")}
    return Packed(BNB_INT8, shape_of(codes), UNSTATED_DTYPE, codes, parts, {"threshold": 6.0})


def _read(checkpoint: Checkpoint, prefix: str) -> Packed:
    kind = next((kind for kind in _TYPES if prefix + _STATE + kind in checkpoint.tensors), None)
    if kind is None:
        return _read_int8(checkpoint, prefix)
    state = checkpoint.take_json(prefix + _STATE + kind)
    rows, columns = map(int, state["shape"])
    settings: dict[str, Any] = {"quant_type": kind, "blocksize": int(state["blocksize"])}
    check_shape("it", (rows, columns))
    if settings["blocksize"] not in BLOCK_SIZES or state.get("nested_blocksize", 256) not in BLOCK_SIZES:
        raise ValueError("its block size is not one that bitsandbytes supports")
    blocks = math.ceil(rows * columns / settings["blocksize"])
    # bitsandbytes may store the codes under any dtype (`quant_storage`), but they are always raw bytes.
    codes = checkpoint.take(prefix + "weight").flatten().view(torch.uint8).reshape(math.ceil(rows * columns / 2), 1)
    parts = {
        "absmax": checkpoint.take(prefix + "weight.absmax", blocks).flatten(),
        "quant_map": checkpoint.take(prefix + "weight.quant_map"),
    }
    if (parts["absmax"].dtype == torch.uint8) != ("nested_offset" in state):
        raise ValueError("its absmax and its quant_state disagree about double quantization")
    if "nested_offset" in state:
        settings["nested_blocksize"] = int(state["nested_blocksize"])
        parts |= {name: checkpoint.take(f"{prefix}weight.{name}") for name in ("nested_absmax", "nested_quant_map")}
        parts["offset"] = torch.tensor(float(state["nested_offset"]), dtype=torch.float32, device=codes.device)
    return Packed(BNB_4BIT, (rows, columns), float_dtype(state["dtype"]), codes, parts, settings)


def _write(weight: Packed) -> Stored:
    parts, settings = dict(weight.parts), weight.settings
    if weight.layout == BNB_INT8:
        row_major = torch.tensor(0, dtype=torch.uint8)
        return Stored({"weight": weight.codes, "SCB": parts["absmax"], "weight_format": row_major})
    state = {**settings, "dtype": dtype_name(weight.dtype), "shape": weight.shape}
    if "offset" in parts:
        state |= {"nested_dtype": "float32", "nested_offset": parts.pop("offset").item()}
    tensors = {"weight": weight.codes} | {f"weight.{name}": part for name, part in parts.items()}
    return Stored(tensors | {_STATE + settings["quant_type"]: json_tensor(state, _STATE_WIDTH)})


register_dialect(Dialect("bitsandbytes", (BNB_4BIT, BNB_INT8), _find, _read, _write, priority=10))
