"""Kernels that call torchao for weights in its tensor classes."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from ..layouts.integer import GROUPED_INT4
from ..layouts.torchao import TORCHAO, rounds_input, to_parts
from ..packed import Packed
from ..support.devices import missing_capability, nvidia_capability
from ..support.libraries import is_installed, require
from .choice import NATIVE, SUBSTITUTE, Kernel, multiply, register_kernel
from .decoded import is_large
from .integer import FloatSums, missing_vnni


def _missing_torchao(device: torch.device) -> str | None:
    return None if is_installed("torchao") else "the torchao package"


def missing_mslk(device: torch.device) -> str | None:
    if not is_installed("mslk") or missing_capability(device, (9, 0)):
        return "the mslk package and an NVIDIA GPU of compute capability 9.0 or later"
    return None


def _emulated(value: Any) -> Any:
    """Return a tensor's description with torchao's emulation in place of its Blackwell kernels."""
    if not isinstance(value, dict):
        return value
    if value.get("_type") == "KernelPreference":
        return {**value, "_data": "EMULATED"}
    return {key: _emulated(item) for key, item in value.items()}


def _rebuild(weight: Packed, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Build torchao's own tensor on the same storage. It has to be built for the dtype of the input."""
    kind, data = weight.settings["_type"], dict(weight.settings["_data"])
    if kind == "MXTensor" and nvidia_capability(device) < (10, 0):
        data = _emulated(data)
    data.update({name: dtype for name in ("dtype", "orig_dtype") if name in data})
    serial = require("torchao.prototype.safetensors.safetensors_utils")
    return serial.object_from_dict({"_type": kind, "_data": data | to_parts(weight)})


def _product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    kind = weight.settings["_type"]
    fused = rounds_input(weight) and kind != "Int8Tensor" and x.is_cuda
    if kind == "Int4Tensor" or fused:  # These GPU kernels exist for bfloat16 alone.
        x = x.bfloat16()
    elif x.dtype == torch.float16 and (kind == "Int8Tensor" or rounds_input(weight)):
        x = x.float()  # torchao sums before it scales, which would overflow float16.
    bias = None if bias is None else bias.to(x.dtype)
    with FloatSums() if kind == "Int8Tensor" and x.is_cpu and missing_vnni() else contextlib.nullcontext():
        return torch.nn.functional.linear(x, _rebuild(weight, x.dtype, x.device), bias)


def _register(
    name: str,
    kinds: tuple[str, ...],
    rounds: bool,
    where: Any = lambda weight, device: True,
    missing_support: Any = lambda device: None,
) -> None:
    def applies(weight: Packed, device: torch.device) -> bool:
        return weight.settings["_type"] in kinds and rounds_input(weight) == rounds and where(weight, device)

    def missing(device: torch.device) -> str | None:
        return _missing_torchao(device) or missing_support(device)

    kernel = Kernel(name, _product, applies, missing, rounds_input=rounds, in_pieces=rounds, priority=NATIVE)
    register_kernel(TORCHAO, kernel)


def _on_a_cpu(weight: Packed, device: torch.device) -> bool:
    """Emulations run only on a CPU. On a GPU, dequantizing is faster, more accurate and takes less memory."""
    return device.type == "cpu"


def _needs_capability(capability: tuple[int, int]) -> Any:
    return functools.partial(missing_capability, needed=capability)


_INTEGER = ("Int8Tensor", "IntxUnpackedToInt8Tensor")
_DECODED = (*_INTEGER, "Float8Tensor", "MXTensor", "NVFP4Tensor")
# Only for small weights, because torchao dequantizes the whole weight to float32.
_register("torchao weight-only product", _DECODED, False, lambda weight, device: not is_large(weight))
_register("torchao integer product", _INTEGER, True)
_register("torchao fp8 product", ("Float8Tensor",), True, missing_support=_needs_capability((8, 9)))
_register("torchao nvfp4 product", ("NVFP4Tensor",), True, missing_support=_needs_capability((10, 0)))
_register("torchao MX product", ("MXTensor",), True, missing_support=_needs_capability((10, 0)))
_register("torchao MX emulation", ("MXTensor",), True, _on_a_cpu)
_register("torchao int4 product", ("Int4Tensor",), False, missing_support=missing_mslk)
_register("torchao int4 by fp8 product", ("Int4Tensor",), True, missing_support=missing_mslk)


def _dynamic_int8(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    """Emulate torchao's 8da4w: quantize each token to int8 and back, then multiply in float."""
    utils = require("torchao.quantization.utils")
    rounded = utils.per_token_dynamic_quant(x.float(), eps=torch.finfo(torch.float32).eps).to(x.dtype)
    return multiply(rounded, weight, bias, weight_only=True)


register_kernel(
    GROUPED_INT4,
    Kernel(
        "torchao 8da4w emulation", _dynamic_int8, _on_a_cpu, _missing_torchao, rounds_input=True, priority=SUBSTITUTE
    ),
)
