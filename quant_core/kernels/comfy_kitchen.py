"""Kernels that call comfy-kitchen for ComfyUI's layouts, in the same way as ComfyUI does."""

import functools
from typing import Any

import comfy_kitchen as ck
import torch
from comfy_kitchen.scaled_mm_v2 import scaled_mm_v2
from torch import Tensor

from ..layouts import ROTATION
from ..layouts.float8 import DTYPES, FP8
from ..layouts.integer import INT8, ROTATED_INT4
from ..layouts.microscaled import MXFP8, NVFP4
from ..layouts.narrow_int8 import FAST_ROTATION, NARROW_INT8, PLANES, as_int8
from ..packed import Packed
from ..support.devices import missing_capability
from .choice import DECODING, NATIVE, Kernel, register_kernel
from .hardware import compiled_kitchen, kitchen_backend, kitchen_narrow_product
from .two_parts import SUFFIX, in_two_parts


def _widened(x: Tensor) -> Tensor:
    """Widen float16 to float32 on a CPU, where comfy-kitchen's reference kernels would overflow in float16."""
    return x.float() if x.dtype == torch.float16 and x.is_cpu else x


def int8_product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    x, rotation = _widened(x), weight.settings[ROTATION]
    bias = None if bias is None else bias.to(x.dtype)
    return ck.int8_linear(x, weight.codes, weight.parts["scale"], bias, x.dtype, bool(rotation), rotation or 256)


def int4_product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    x, settings = _widened(x), weight.settings
    bias = None if bias is None else bias.to(x.dtype)
    return ck.convrot_w4a4_linear(
        x, weight.codes, weight.parts["scale"], bias, settings[ROTATION], 64, settings.get("linear_dtype", "int4")
    )


def expanded_product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    return int8_product(x, as_int8(weight), bias)


def narrow_product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    x, parts = _widened(x), weight.parts
    scales = parts["group_scale"]
    return ck.w4a8_int8_linear(
        x,
        weight.codes,
        scales.view(torch.float8_e4m3fn) if scales.dtype == torch.uint8 else scales,
        parts["scale"],
        codebook=parts.get("codebook"),
        bias=None if bias is None else bias.to(x.dtype),
        group_size=weight.shape[1] // scales.shape[1],
        convrot_groupsize=weight.settings[ROTATION],
        out_dtype=x.dtype,
    )


def unrounded_product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    """Multiply on the int8 kernel, but with the accuracy of float activations."""
    product = int8_product
    if weight.layout == NARROW_INT8:
        bits = weight.settings["bits"]
        is_compiled = _fits_narrow_kernel(bits, weight, x.device) and not kitchen_narrow_product(bits, x.device)
        product = narrow_product if is_compiled else expanded_product
    return in_two_parts(product, x, weight, bias)


def fp8_product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    dtype = DTYPES[weight.settings["kind"]]
    scale = weight.parts.get("input_scale", x.new_ones((), dtype=torch.float32))
    codes = ck.quantize_per_tensor_fp8(x, scale, dtype)
    return scaled_mm_v2(
        codes, weight.codes.view(dtype).t(), scale_a=scale, scale_b=weight.parts["scale"], bias=bias, out_dtype=x.dtype
    )


def nvfp4_product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    parts = weight.parts
    scale = parts["input_scale"] if "input_scale" in parts else (x.abs().amax() / (448 * 6)).float().clamp(min=1e-30)
    codes, blocks = ck.quantize_nvfp4(x, scale, pad_16x=bool(x.shape[0] % 16 or x.shape[1] % 16))
    weight_blocks = parts["block_scale"].view(torch.float8_e4m3fn)
    output = ck.scaled_mm_nvfp4(codes, weight.codes, scale, parts["scale"], blocks, weight_blocks, bias, x.dtype)
    return output[: len(x), : weight.shape[0]]


def mxfp8_product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    codes, blocks = ck.quantize_mxfp8(x, pad_32x=bool(x.shape[0] % 32 or x.shape[1] % 32))
    weight_blocks = weight.parts["block_scale"].view(torch.float8_e8m0fnu)
    output = ck.scaled_mm_mxfp8(codes, weight.codes.view(torch.float8_e4m3fn), blocks, weight_blocks, bias, x.dtype)
    return output[: len(x), : weight.shape[0]]


def _decoded_product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    parts = weight.parts
    if weight.layout == FP8:
        codes = weight.codes.view(DTYPES[weight.settings["kind"]])
        values = ck.dequantize_per_tensor_fp8(codes, parts["scale"], x.dtype)
    elif weight.layout == NVFP4:
        blocks = parts["block_scale"].view(torch.float8_e4m3fn)
        values = ck.dequantize_nvfp4(weight.codes, parts["scale"], blocks, x.dtype)
    else:
        blocks = parts["block_scale"].view(torch.float8_e8m0fnu)
        values = ck.dequantize_mxfp8(weight.codes.view(torch.float8_e4m3fn), blocks, x.dtype)
    return torch.nn.functional.linear(x, values[: weight.shape[0], : weight.shape[1]], bias)


def _one_scale(weight: Packed, device: torch.device) -> bool:
    """comfy-kitchen's fp8 kernels take one scale, and silently give wrong results with a scale per row."""
    return weight.layout != FP8 or weight.parts["scale"].numel() == 1


def _on_a_gpu(weight: Packed, device: torch.device) -> bool:
    return device.type != "cpu"


def _fits_narrow_kernel(bits: int, weight: Packed, device: torch.device) -> bool:
    """comfy-kitchen's kernels for 3 to 6 bits require a Hadamard rotation size of 256."""
    return _on_a_gpu(weight, device) and (weight.settings["bits"], weight.settings[ROTATION]) == (bits, FAST_ROTATION)


def _unrounded_on_a_gpu(weight: Packed, device: torch.device) -> bool:
    return device.type == "cuda" and bool(weight.settings.get("full_precision"))


def _decodes_well(function: str, weight: Packed, device: torch.device) -> bool:
    return _one_scale(weight, device) and (device.type == "cpu" or not compiled_kitchen(function, device))


def _register(
    layout: str, name: str, product: Any, function: str, capability: tuple[int, int] | None = None, **facts: Any
) -> None:
    """Register a kernel. On a GPU, it is used only if comfy-kitchen has a compiled version of `function`."""

    def missing(device: torch.device) -> str | None:
        compiled = compiled_kitchen(function, device) if function and device.type != "cpu" else None
        return (capability and missing_capability(device, capability)) or compiled

    def backend(device: torch.device) -> str:
        return kitchen_backend(function, device) if function and device.type != "cpu" else ""

    register_kernel(layout, Kernel(name, product, missing_support=missing, priority=NATIVE, backend=backend, **facts))


_INTEGER, _EXPANDED = "comfy-kitchen integer product", "expand to int8, then comfy-kitchen's integer product"
_register(INT8, _INTEGER, int8_product, "int8_linear", applies=_on_a_gpu, rounds_input=True)
_register(ROTATED_INT4, _INTEGER, int4_product, "convrot_w4a4_linear", applies=_on_a_gpu, rounds_input=True)
for _bits in PLANES:
    register_kernel(
        NARROW_INT8,
        Kernel(
            _INTEGER,
            narrow_product,
            functools.partial(_fits_narrow_kernel, _bits),
            functools.partial(kitchen_narrow_product, _bits),
            rounds_input=True,
            priority=NATIVE,
            backend=functools.partial(kitchen_backend, "w4a8_int8_linear"),
        ),
    )
_register(NARROW_INT8, _EXPANDED, expanded_product, "int8_linear", applies=_on_a_gpu, rounds_input=True, emulates=True)
for _layout in (INT8, NARROW_INT8):
    _register(_layout, _INTEGER + SUFFIX, unrounded_product, "int8_linear", applies=_unrounded_on_a_gpu)

for _layout, _product, _capability, _encoder, _decoder in (
    (FP8, fp8_product, (8, 9), "", "dequantize_per_tensor_fp8"),  # torch itself has the fp8 matmul.
    (NVFP4, nvfp4_product, (10, 0), "quantize_nvfp4", "dequantize_nvfp4"),
    (MXFP8, mxfp8_product, (10, 0), "quantize_mxfp8", "dequantize_mxfp8"),
):
    _name = f"comfy-kitchen {_layout} product"
    _register(_layout, _name, _product, _encoder, _capability, applies=_one_scale, rounds_input=True)
    register_kernel(
        _layout,
        Kernel(
            "comfy-kitchen decode, then multiply",
            _decoded_product,
            functools.partial(_decodes_well, _decoder),
            decodes_whole=True,
            priority=DECODING,
        ),
    )
