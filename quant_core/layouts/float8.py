"""The fp8 layout, with one scale for the matrix or one for each row."""

import torch
from torch import Tensor

from ..packed import Packed
from .base import ComfyFormat, Layout, register_layout
from .codes import fp8_to_float
from .scales import ScaleSpec

DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def _fp8(weight: Packed) -> Tensor:
    """The codes are [O, I] in the fp8 format `kind`. `scale` is a scalar or [O, 1]. Only kernels use `input_scale`."""
    return fp8_to_float(weight.codes, weight.settings["kind"]).mul_(weight.parts["scale"])


def is_plain_fp8(weight: Packed) -> bool:
    """Return whether the weight is an unscaled fp8 tensor from a file, as `packed_if_fp8` wraps it."""
    is_weight_only_fp8 = weight.layout == FP8 and weight.settings.get("full_precision") and not weight.method
    return bool(is_weight_only_fp8 and (weight.parts["scale"] == 1).all())


def _format(name: str, kind: str) -> ComfyFormat:
    keys = {"scale": ("weight_scale", None)}
    return ComfyFormat(
        name,
        "TensorCoreFP8Layout",
        DTYPES[kind],
        keys,
        {"kind": kind},
        is_misread=lambda weight: weight.parts["scale"].numel() > 1,
    )


FP8 = register_layout(
    Layout(
        "fp8",
        _fp8,
        by_row=True,
        is_fp8=lambda weight: True,
        scales=lambda weight: {
            "scale": ScaleSpec.by_row(weight.parts["scale"], weight.shape[0]),
            "input_scale": ScaleSpec(),
        },
        input_scales=("input_scale",),
        comfy_formats=(_format("float8_e4m3fn", "e4m3"), _format("float8_e5m2", "e5m2")),
    )
)
