"""The fouroversix library's dialect. Its NVFP4 is read into ComfyUI's layout, and saved in ComfyUI's dialect."""

import math

import torch
from torch import Tensor

from ..layouts import ScaleSpec
from ..layouts.codes import e2m1_to_float, fp8_to_float, round_up, swizzle, unswizzle
from ..layouts.microscaled import MXFP4
from ..layouts.moves import nvfp4
from ..packed import Packed
from ..support.limits import check_shape
from .base import UNSTATED_DTYPE, Checkpoint, Dialect, Stored, register_dialect

_VALUES, _SCALES, _AMAX, _SIZES = (
    f"quantized_weight_{name}" for name in ("values", "scale_factors", "amax", "metadata")
)
_DIVISORS = {"static_6": 2688, "static_4": 1792, "mse": 1536, "mae": 1536, "abs_max": 1536}


def _divisor(checkpoint: Checkpoint, prefix: str, codes: Tensor, blocks: Tensor) -> float:
    """Infer the value that the largest weight was scaled to.

    No tensor records it, but it is the largest decoded value.
    """
    if not blocks.is_meta:
        scales = fp8_to_float(blocks, "e4m3")
        # The largest weight is in a block with a scale of 256 (code 6) or more, so only those blocks are decoded.
        top = scales >= 256
        values = e2m1_to_float(codes.unflatten(1, (-1, 8))[top], high_first=False).abs() * scales[top].unsqueeze(1)
        if values.numel() and values.max().item() in _DIVISORS.values():
            return values.max().item()
    config = checkpoint.config
    config = {**config, **(config.get("module_config_overrides") or {}).get(prefix.rstrip("."), {})}
    rule = config.get("weight_scale_rule") or config.get("scale_rule")
    if rule not in _DIVISORS and not blocks.is_meta and codes.bitwise_and(0x77).any():
        raise ValueError("its scale_rule is not in a config.json, and cannot be inferred from its values")
    return _DIVISORS.get(str(rule), 1536)


def _read(checkpoint: Checkpoint, prefix: str) -> Packed:
    rows, columns, padded_rows, padded_columns, packed, swizzled = checkpoint.take(prefix + _SIZES, 6).tolist()
    check_shape("it", (padded_rows, padded_columns))
    if not (packed and 0 < rows <= padded_rows and 0 < columns <= padded_columns):
        raise ValueError("its values are not packed, or its sizes are damaged")
    codes = checkpoint.take_bytes(prefix + _VALUES, (padded_rows, padded_columns // 2))
    # The scales' dtype tells NVFP4 from MXFP4. If they are raw bytes, a float32 amax means NVFP4.
    stored_as, largest = (
        checkpoint.tensors.get(prefix + _SCALES),
        checkpoint.take_scale(prefix + _AMAX, ScaleSpec((), "float")),
    )
    is_nvfp4 = (
        largest.dtype == torch.float32
        if stored_as is None or stored_as.dtype == torch.uint8
        else stored_as.dtype != torch.float8_e8m0fnu
    )
    group, kind = (16, "e4m3") if is_nvfp4 else (32, "e8m0")
    scales = checkpoint.take_scale(prefix + _SCALES, ScaleSpec((padded_rows, padded_columns // group), kind))
    count, stored = math.ceil(columns / group), padded_columns // group
    blocks = (unswizzle(scales, padded_rows, stored) if swizzled else scales.view(padded_rows, stored))[:rows, :count]
    codes = codes[:rows, : count * group // 2]
    weight = Packed(MXFP4, (rows, columns), UNSTATED_DTYPE, codes, {"block_scale": blocks})
    if group == 32:
        return weight
    return nvfp4(
        weight, codes, blocks, largest.float() / _divisor(checkpoint, prefix, codes, blocks), weight_only=False
    )


def _write(weight: Packed) -> Stored:
    rows, columns = weight.shape
    padded_rows, padded_columns = round_up(rows, 128), round_up(columns, 4 * 32)
    padding = (0, padded_columns // 2 - weight.codes.shape[1], 0, padded_rows - rows)
    return Stored(
        {
            _VALUES: torch.nn.functional.pad(weight.codes, padding),
            _SCALES: swizzle(weight.parts["block_scale"]).flatten().view(torch.float8_e8m0fnu),
            _AMAX: torch.zeros(1, dtype=torch.bfloat16),
            _SIZES: torch.tensor([rows, columns, padded_rows, padded_columns, 1, 1]),
        }
    )


register_dialect(
    Dialect("fouroversix", (MXFP4,), lambda checkpoint: checkpoint.layers_with(_VALUES), _read, _write, priority=50)
)
