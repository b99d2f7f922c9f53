"""Recognise files and tensors that cannot be read, and refuse them by name so that nothing is silently dropped."""

import re
from collections.abc import Collection, Mapping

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

_SDNQ = ("SDNQ", "the ComfyUI-SDNQ node pack or the sdnq package")
_FORMATS = (
    (r"\.(wscales|wtscale)$", "Nunchaku (SVDQuant)", "the ComfyUI-nunchaku node pack"),
    (r"\.(smooth_factor|proj_down)$", "SVDQuant, with a low-rank branch", "the loader that it was made for"),
    (
        r"(^|\.)(sign_mantissa|encoded_exponent)$",
        "DFloat11",
        "the ComfyUI-DFloat11 node pack or the dfloat11 package",
    ),
    (r"\.qweight$", "GPTQ or AWQ", "transformers"),
    (r"\.weight\._data", "optimum-quanto", "the optimum-quanto package"),
    (r"\.(q|k|v|o|up|down|gate)_proj\.biases$|\.to_[qkv]\.biases$", "MLX", "Apple's MLX"),
    (r"\.W_q$", "HQQ", "the hqq package"),
    (r"\.(trellis|q_weight)$", "ExLlama", "ExLlama"),
    (r"\.(svd_up|svd_down)$", *_SDNQ),
    (r"\.int8_weight$", "TurboDiffusion", "TurboDiffusion"),
)
"""The formats that are not read, each as a pattern for its keys, its name, and the software that opens it."""
_QUANTIZATION_KEY = re.compile(
    r"(^|\.)(weight_(scal[ea]|packed|zero_point|global_scale|g_idx|shape|s_rel|s_channel|blocks|format|codes|part_)\w*|_weight_\w+|"
    r"scale_(weight|input)|input_(global_)?scale|pre_quant_scale|SCB|"
    r"quantized_weight_\w+|weight\.(\w+absmax|absmax|\w*quant_\w+).*)$"
)
_BESIDE_SCALES = ("weight", "bias", "zeros")
"""`scales` counts as a quantization scale only beside one of these. Alone, it may be a model's own parameter."""
_EMBEDDING = re.compile(r"(shared|emb\w*)\.weight$")
"""Matches embeddings, which are exempt from the test below, because T5's has values as large as scaled fp8 codes."""
_MIN_SCALED_PEAK = 224
"""Scaling takes a layer's largest value to the top of e4m3's range. No unscaled layer comes near this value."""
_SAMPLED_LAYERS = 4
_SCALE = re.compile(r"scales?|zeros?|zero_points?|a(bs)?max")
_LOW_RANK = re.compile(r"(^|[._])(lora[._](up|down|[ab])|svd_?(up|down|[uvab])|low_?rank\w*)(\.|$)", re.IGNORECASE)
_HARMLESS = ("bias", "comfy_attention.config")


def _other_format(key: str, name: str, opener: str) -> QuantError:
    return QuantError(
        f"The layer {key.rpartition('.')[0]} is in the format of {name}, which Quant Core does not read. "
        f"Use {opener} to open it, or quantize the original model."
    )


def _refuse_sdnq(tensors: Mapping[str, Tensor]) -> None:
    """Refuse SDNQ without a low-rank part, which shows only as one-byte codes beside a `scale`."""
    for key in (key for key in tensors if key.endswith(".scale")):
        weight = tensors.get(key.removesuffix("scale") + "weight")
        if weight is None or is_packed(weight) or weight.element_size() > 1:
            continue
        # Other programs also store fp8 with a single `scale`.
        if not weight.is_floating_point() or tensors[key].ndim > 1:
            raise _other_format(key, *_SDNQ)


def refuse_other_formats(keys: Collection[str], config: Mapping[str, object]) -> None:
    for pattern, name, opener in _FORMATS:
        if key := next(filter(re.compile(pattern).search, keys), None):
            if name == "GPTQ or AWQ" and config.get("quant_method") in ("gptq", "awq"):
                name = str(config["quant_method"]).upper()
            raise _other_format(key, name, opener)


def _without_their_scales(tensors: Mapping[str, Tensor], flagged: bool) -> list[str]:
    """Return the fp8 matrices that look like plain fp8, but hold scaled values whose scales are missing."""
    layouts = {unwrap(tensor).layout for tensor in tensors.values() if is_packed(tensor)}
    plain = {
        key: kind
        for key, tensor in tensors.items()
        for kind, dtype in DTYPES.items()
        if tensor.dtype == dtype and tensor.ndim == 2 and key.endswith(".weight")
    }

    def is_scaled(key: str) -> bool:
        return bool(fp8_to_float((tensors[key].view(torch.uint8) & 127).max(), plain[key]) >= _MIN_SCALED_PEAK)

    known = [key for key in plain if tensors[key].numel() and not tensors[key].is_meta and not _EMBEDDING.search(key)]
    # If the file has no scales at all, a sample of layers decides whether the rest are worth reading.
    sample = known[:: max(1, len(known) // _SAMPLED_LAYERS)]
    has_scales = flagged or layouts & {FP8, BLOCK_FP8, MXFP8} or 2 * sum(map(is_scaled, sample)) > max(2, len(sample))
    named = [key for key in plain if key.removesuffix("weight") + "scale" in tensors]
    return named or ([key for key in known if is_scaled(key)] if has_scales else [])


def refuse_strays(tensors: Mapping[str, Tensor], flagged: bool = False) -> None:
    """Raise if any codes or scales are left after every dialect has claimed its tensors.

    `flagged` says that the file declares itself as scaled fp8.
    """
    _refuse_sdnq(tensors)
    codes = (torch.int8, torch.uint8, torch.int32)
    strays = [
        key
        for key, tensor in tensors.items()
        if _QUANTIZATION_KEY.search(key)
        or (key.endswith(".weight") and tensor.ndim > 1 and tensor.dtype in codes)
        or (key.endswith(".scales") and any(key.removesuffix("scales") + name in tensors for name in _BESIDE_SCALES))
    ]
    if strays := strays or _without_their_scales(tensors, flagged):
        raise QuantError(
            f"{some(strays)} must be part of a quantized layer, but the rest of that layer is missing, or Quant Core "
            "does not read its format. Use the loader that the file was made for."
        )


def mistaken_kind(keys: Collection[str]) -> str:
    """Return a sentence if the keys show another kind of file, such as a LoRA or a VAE, and otherwise ""."""
    return f" It looks like {kind}." if (kind := other_kind(keys)) else ""


def _is_needed(key: str, layers: Mapping[str, bool]) -> bool:
    """Return whether an unused key is a scale or part of a quantized layer. A norm's weight called `scale` is not."""
    if owner := next((name for name in parents(key) if name in layers), None):
        part = key.removeprefix(f"{owner}.")
        return part not in _HARMLESS and bool(layers[owner] or _SCALE.search(part))
    path, _, last = key.rpartition(".")
    return bool(_SCALE.fullmatch(last)) and "norm" not in path.rpartition(".")[2]


def refuse_needed(unused: Collection[str], layers: Mapping[str, bool]) -> None:
    """Raise if a weight would be wrong without one of a file's unused keys.

    `layers` maps each of the model's Linear and Embedding layers to whether it is quantized.
    """
    if factors := [key for key in unused if _LOW_RANK.search(key)]:
        raise QuantError(
            f"It has a low-rank branch beside its weights, in {some(factors)}. Quant Core cannot apply that branch, "
            "and the output would be wrong without it. Use the loader that the file was made for, or a file with the "
            "branch merged in."
        )
    if needed := [key for key in unused if _is_needed(key, layers)]:
        raise QuantError(
            f"It also holds {some(needed)}, which Quant Core cannot apply to this model, and the output would be "
            "wrong without that. Use the loader that the file was made for."
        )
