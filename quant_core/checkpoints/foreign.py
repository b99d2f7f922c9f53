"""Name what a file is when it is not something that can be read, so that no tensor is dropped in silence."""

import re
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from ..comfy_format.other_models import other_kind
from ..dialects.base import parents
from ..errors import QuantError, some
from ..layouts.affine import BLOCK_FP8
from ..layouts.codes import fp8_to_float
from ..layouts.float8 import DTYPES, FP8
from ..layouts.microscaled import MXFP8
from ..tensor import is_packed, unwrap

_FORMATS = (
    (r"\.(wscales|smooth_factor|proj_down)$", "Nunchaku (SVDQuant)"),
    (r"\.qweight$", "GPTQ or AWQ"),
    (r"\.weight\._data", "optimum-quanto"),
    (r"\.(q|k|v|o|up|down|gate)_proj\.biases$", "MLX"),
    (r"\.W_q$", "HQQ"),
    (r"\.(trellis|q_weight)$", "ExLlama"),
    (r"\.(svd_up|svd_down)$", "SDNQ"),
    (r"\.int8_weight$", "TurboDiffusion"),
)
_STRAY = re.compile(
    r"(^|\.)(weight_(scal[ea]|packed|zero_point|global_scale|g_idx|shape|s_rel|s_channel|blocks|format|codes|part_)\w*|_weight_\w+|"
    r"scale_(weight|input)|input_(global_)?scale|pre_quant_scale|SCB|"
    r"quantized_weight_\w+|weight\.(\w+absmax|absmax|\w*quant_\w+).*)$"
)
_BESIDE_SCALES = ("weight", "bias", "zeros")
"""By itself, `scales` may be a model's own parameter."""
_TABLE = re.compile(r"(shared|emb\w*)\.weight$")
"""T5's table holds values as large as scaled codes."""
_SCALED_TOP = 224
"""A scale takes a layer's largest value to the top of e4m3's range. No unscaled layer comes near it."""
_SAMPLED_LAYERS = 4
_SCALE = re.compile(r"scales?|zeros?|zero_points?|a(bs)?max")
_HARMLESS = ("bias", "comfy_attention.config")


def _refuse_sdnq(tensors: Mapping[str, Tensor]) -> None:
    """Without its low-rank part, it has only whole numbers beside a `scale`."""
    for key in (key for key in tensors if key.endswith(".scale")):
        weight = tensors.get(key.removesuffix("scale") + "weight")
        if weight is not None and weight.dtype in (torch.int8, torch.uint8) and not is_packed(weight):
            raise QuantError(
                f"The layer {key.rpartition('.')[0]} has integers beside a `scale`, as in the format of SDNQ, "
                "which Quant Core does not read. Use that format's own loader, or quantize the float model."
            )


def refuse_other_formats(keys: Collection[str], config: Mapping[str, object]) -> None:
    for pattern, name in _FORMATS:
        if key := next(filter(re.compile(pattern).search, keys), None):
            if name == "GPTQ or AWQ" and config.get("quant_method") in ("gptq", "awq"):
                name = str(config["quant_method"]).upper()
            raise QuantError(
                f"The layer {key.rpartition('.')[0]} is in the format of {name}, which Quant Core does not read. "
                "Use that format's own loader, or quantize the float model."
            )


def _without_their_scales(tensors: Mapping[str, Tensor], flagged: bool) -> list[str]:
    """The fp8 matrices that would pass for plain fp8, though their values are still scaled."""
    layouts = {unwrap(tensor).layout for tensor in tensors.values() if is_packed(tensor)}
    plain = {
        key: kind
        for key, tensor in tensors.items()
        for kind, dtype in DTYPES.items()
        if tensor.dtype == dtype and tensor.ndim == 2 and key.endswith(".weight")
    }

    def is_scaled(key: str) -> bool:
        return bool(fp8_to_float((tensors[key].view(torch.uint8) & 127).max(), plain[key]) >= _SCALED_TOP)

    known = [key for key in plain if tensors[key].numel() and not tensors[key].is_meta and not _TABLE.search(key)]
    # Where no scale at all is left, a few layers show whether the rest are worth reading.
    sample = known[:: max(1, len(known) // _SAMPLED_LAYERS)]
    has_scales = flagged or layouts & {FP8, BLOCK_FP8, MXFP8} or 2 * sum(map(is_scaled, sample)) > max(2, len(sample))
    named = [key for key in plain if key.removesuffix("weight") + "scale" in tensors]
    return named or ([key for key in known if is_scaled(key)] if has_scales else [])


def refuse_strays(tensors: Mapping[str, Tensor], flagged: bool = False) -> None:
    """After every dialect has taken its own, no codes and no scales may be left.

    `flagged` says that the file called itself scaled fp8.
    """
    _refuse_sdnq(tensors)
    codes = (torch.int8, torch.uint8, torch.int32)
    strays = [
        key
        for key, tensor in tensors.items()
        if _STRAY.search(key)
        or (key.endswith(".weight") and tensor.ndim > 1 and tensor.dtype in codes)
        or (key.endswith(".scales") and any(key.removesuffix("scales") + name in tensors for name in _BESIDE_SCALES))
    ]
    if strays := strays or _without_their_scales(tensors, flagged):
        raise QuantError(
            f"{some(strays)} must be part of a quantized layer, but its scales, codes or marker are missing, or its "
            "format is one that Quant Core does not read. Fetch the file again, or use the loader it was made for."
        )


def mistaken_kind(keys: Collection[str]) -> str:
    """A sentence if the keys are those of something that is no model, else nothing."""
    return f" It looks like {kind}." if (kind := other_kind(keys)) else ""


def needed_among(unused: Iterable[str], layers: Mapping[str, bool]) -> list[str]:
    """Those of a file's unused keys without which a weight would be wrong: scales, and all inside a quantized layer.

    `layers` says of each Linear and table whether it is quantized. Some models call a norm's weight `scale`.
    """
    needed = []
    for key in unused:
        path, _, last = key.rpartition(".")
        if owner := next((name for name in parents(key) if name in layers), None):
            part = key.removeprefix(f"{owner}.")
            is_needed = part not in _HARMLESS and (layers[owner] or _SCALE.search(part))
        else:
            is_needed = _SCALE.fullmatch(last) and "norm" not in path.rpartition(".")[2]
        needed += [key] if is_needed else []
    return needed
