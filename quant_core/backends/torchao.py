"""The methods of torchao.

They build its tensors directly, because `quantize_` would also change the process's compiler and matmul settings.
"""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..kernels import hardware
from ..kernels.torchao import missing_mslk
from ..layouts.codes import pack_nibbles, swizzle, swizzled_bytes
from ..layouts.integer import GROUPED_INT4
from ..layouts.torchao import from_parts
from ..packed import Packed, shape_of
from ..registry import register_quant_backend
from ..solvers.by_slabs import by_slabs
from ..solvers.grids import Integers, Microscaled, Nvfp4Grid, ShiftedIntegers
from ..solvers.scale_search import Solver
from ..support.devices import missing_capability
from ..support.libraries import require
from .base import option
from .packed import Method, PackedBackend, method, search_option

BACKEND = "torchao"
_SERIAL = "torchao.prototype.safetensors.safetensors_utils"
_GROUP_SIZES = (32, 64, 128, 256)


@register_quant_backend(BACKEND)
class TorchaoBackend(PackedBackend):
    library = _SERIAL
    priority = 40


@dataclass(frozen=True)
class TensorMethod(Method):
    """A method whose weight is one of torchao's tensor classes."""

    by_rows: ClassVar[bool] = False
    """Whether the weight can be quantized in slabs: its parts split by rows, and its description has no shape."""

    def tensor(self, weight: Tensor, ao: Any) -> Tensor:
        """Quantize the weight to torchao's tensor. `ao` is the module that holds every class that torchao can save."""
        raise NotImplementedError

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        solve = functools.partial(self.solve_by, self.tensor, dtype)
        return by_slabs(weight, solve) if self.by_rows else solve(weight)

    def solve_by(self, make: Callable[[Tensor, Any], Tensor], dtype: torch.dtype, weight: Tensor) -> Packed:
        ao = require(_SERIAL)
        # Widen float16, because its scales underflow and the MX and NVFP4 classes refuse it.
        tensor = make(weight.float() if weight.dtype == torch.float16 else weight, ao)
        description = json.loads(json.dumps(tensor, cls=ao.TensorSubclassAttributeJSONEncoder))
        for name in {"dtype", "orig_dtype"} & description["_data"].keys():
            description["_data"][name]["_data"] = str(dtype).removeprefix("torch.")
        parts = {name: getattr(tensor, name) for name in description["_tensor_data_names"]}
        return from_parts(description, parts, shape_of(weight), dtype)

    def refilled(self, weight: Tensor, dtype: torch.dtype, codes: Tensor, **parts: Tensor) -> Packed:
        """Build torchao's own tensor for the weight, and replace its codes and parts with the given ones."""
        own = self.solve(weight, dtype)
        parts = {name: part.to(own.parts[name].dtype).reshape(own.parts[name].shape) for name, part in parts.items()}
        return replace(own, codes=codes.view(own.codes.dtype), parts={**own.parts, **parts})


def _nibbles(levels: Tensor) -> Tensor:
    return pack_nibbles(levels.to(torch.int8), high_first=False)


def _per_row() -> Any:
    return require("torchao.quantization").PerRow()


@method("torchao_int8_w8a16", BACKEND, "int8 weights, float activations", 8)
@dataclass(frozen=True)
class Int8WeightOnly(TensorMethod):
    fast_on = staticmethod(hardware.nowhere)
    takes_calibration = True

    def tensor(self, weight: Tensor, ao: Any) -> Tensor:
        return ao.Int8Tensor.from_hp(weight, _per_row())

    def solve_with(self, solver: Solver, weight: Tensor, dtype: torch.dtype) -> Packed:
        rounded = solver(weight, Integers(weight.shape[1], -128, 127))
        return self.refilled(weight, dtype, rounded.levels.to(torch.int8), scale=rounded.by_row())

    def weight_bytes(self, rows: int, columns: int) -> int:
        return rows * columns + 5 * rows


@method("torchao_int8_w8a8", BACKEND, "int8 weights and activations, without rotation", 8)
@dataclass(frozen=True)
class Int8Dynamic(Int8WeightOnly):
    fast_on = staticmethod(hardware.integer_product)

    def tensor(self, weight: Tensor, ao: Any) -> Tensor:
        return ao.Int8Tensor.from_hp(weight, _per_row(), act_quant_kwargs=ao.QuantizeTensorToInt8Kwargs(_per_row()))


def _float8(weight: Tensor, ao: Any, **kwargs: Any) -> Tensor:
    # Without a lower bound an all-zero row becomes NaN.
    return ao.Float8Tensor.from_hp(weight, torch.float8_e4m3fn, _per_row(), hp_value_lb=1e-12, **kwargs)


@method("torchao_fp8_w8a16", BACKEND, "fp8 weights with a scale per row, float activations", 8)
@dataclass(frozen=True)
class Fp8WeightOnly(TensorMethod):
    is_fp8 = True
    fast_on = staticmethod(hardware.nowhere)

    def tensor(self, weight: Tensor, ao: Any) -> Tensor:
        return _float8(weight, ao)

    def weight_bytes(self, rows: int, columns: int) -> int:
        return rows * columns + 4 * rows


@method("torchao_fp8_w8a8", BACKEND, "fp8 weights and activations per row; needs the RTX 40 series", 8)
@dataclass(frozen=True)
class Fp8Dynamic(Fp8WeightOnly):
    fast_on = staticmethod(hardware.fp8_product)
    sides = (16, 16)
    substitute = "torchao_fp8_w8a16"

    def missing_support(self, device: torch.device) -> str | None:
        return missing_capability(device, (8, 9))

    def tensor(self, weight: Tensor, ao: Any) -> Tensor:
        activations = ao.QuantizeTensorToFloat8Kwargs(torch.float8_e4m3fn, _per_row(), hp_value_lb=1e-12)
        product = require("torchao.float8.inference").Float8MMConfig(use_fast_accum=True)
        return _float8(weight, ao, mm_config=product, act_quant_kwargs=activations)


@dataclass(frozen=True)
class GroupedInt4(Method):
    """The base of torchao's int4 methods, which have a scale for each group."""

    group_size: int = option(
        128, "How many weights share one scale. Smaller is more accurate, but takes more memory.", _GROUP_SIZES
    )

    def multiples(self) -> tuple[int, int]:
        return (1, self.group_size)

    def weight_bytes(self, rows: int, columns: int) -> int:
        return rows * columns // 2 + 4 * rows * columns // self.group_size


@method("torchao_int4_w4a16", BACKEND, "int4 weights in groups, float activations", 4.25)
@dataclass(frozen=True)
class Int4WeightOnly(GroupedInt4, TensorMethod):
    fast_on = staticmethod(missing_mslk)
    takes_calibration = True

    scale_search: bool = search_option()

    def tensor(self, weight: Tensor, ao: Any) -> Tensor:
        # Int4Tensor.from_hp needs mslk. These primitives compute the same affine codes on any device.
        primitives = require("torchao.quantization.quant_primitives")
        block, weight = [1, self.group_size], weight.float()
        scale, zero = primitives._choose_qparams_affine_tinygemm(
            weight, ao.MappingType.ASYMMETRIC, block, torch.int32, 0, 15, 1e-12, torch.bfloat16, torch.bfloat16
        )
        codes = primitives._quantize_affine_tinygemm(weight, block, scale.float(), zero.float(), torch.int32, 0, 15)
        packed = pack_nibbles((codes - 8).to(torch.int8), high_first=False).view(torch.int8)
        scale, zero = (part.view(len(weight), -1).t().contiguous() for part in (scale, zero))
        return ao.Int4Tensor(packed, scale, zero, block, list(weight.shape))

    def solve_with(self, solver: Solver, weight: Tensor, dtype: torch.dtype) -> Packed:
        rounded = solver(weight, ShiftedIntegers(self.group_size, -8, 7, torch.bfloat16, zero_point=False))
        scale, zero = rounded.by_row().t(), rounded.by_row(1).t()
        return self.refilled(weight, dtype, _nibbles(rounded.levels), scale=scale, zero_point=zero)


@method("torchao_int4_w4a8", BACKEND, "int4 weights, fp8 activations; needs mslk and an H100 or later", 4.25)
@dataclass(frozen=True)
class Int4Fp8(GroupedInt4, TensorMethod):
    fast_on = staticmethod(missing_mslk)
    substitute = "torchao_8da4w"

    def missing_support(self, device: torch.device) -> str | None:
        return missing_mslk(device)

    def tensor(self, weight: Tensor, ao: Any) -> Tensor:
        return ao.Int4Tensor.from_hp(weight.bfloat16(), [1, self.group_size], torch.float8_e4m3fn)


@method("torchao_mxfp8_w8a8", BACKEND, "MXFP8 weights and activations; emulated before the RTX 50 series", 8.25)
@dataclass(frozen=True)
class Mxfp8(TensorMethod):
    is_fp8 = True
    fast_on = staticmethod(hardware.microscaled_product)
    sides = (1, 32)
    by_rows = True
    element: ClassVar[str] = "float8_e4m3fn"
    bits: ClassVar[int] = 8

    scale_search: bool = search_option()

    def tensor(self, weight: Tensor, ao: Any) -> Tensor:
        element = getattr(torch, self.element)
        shared = {
            "block_size": 32,
            "scaling_mode": ao.ScaleCalculationMode.RCEIL,
            "kernel_preference": ao.KernelPreference.AUTO,
            "is_swizzled_scales": True,
        }
        activations = ao.QuantizeTensorToMXKwargs(elem_dtype=element, **shared)
        return ao.MXTensor.to_mx(weight, element, act_quant_kwargs=activations, **shared)

    def solve_with(self, solver: Solver, weight: Tensor, dtype: torch.dtype) -> Packed:
        grid = Microscaled(32, self.bits)
        codes, blocks = grid.encode(solver(weight, grid))
        return self.refilled(weight, dtype, _nibbles(codes) if self.bits == 4 else codes, scale=swizzle(blocks))

    def weight_bytes(self, rows: int, columns: int) -> int:
        return rows * columns * self.bits // 8 + swizzled_bytes(rows, columns // 32)


@method("torchao_mxfp4_w4a4", BACKEND, "MXFP4 weights and activations; emulated before the RTX 50 series", 4.25)
@dataclass(frozen=True)
class Mxfp4(Mxfp8):
    is_fp8 = False
    element = "float4_e2m1fn_x2"
    bits = 4
    takes_calibration = True


@method("torchao_nvfp4_w4a16", BACKEND, "NVFP4 weights, float activations", 4.5)
@dataclass(frozen=True)
class Nvfp4WeightOnly(TensorMethod):
    fast_on = staticmethod(hardware.nowhere)
    sides = (16, 16)
    takes_calibration = True

    scale_search: bool = search_option()

    def activations(self, ao: Any) -> Any:
        return None

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        scale = (weight.abs().amax().float() / (448 * 6)).clamp(min=1e-30)

        def make(rows: Tensor, ao: Any) -> Tensor:
            return ao.NVFP4Tensor.to_nvfp4(
                rows, per_tensor_scale=scale, is_swizzled_scales=True, act_quant_kwargs=self.activations(ao)
            )

        return by_slabs(weight, functools.partial(self.solve_by, make, dtype))

    def solve_with(self, solver: Solver, weight: Tensor, dtype: torch.dtype) -> Packed:
        grid = Nvfp4Grid.for_weight(weight)
        codes, blocks = grid.encode(solver(weight, grid))
        unit = weight.new_tensor(grid.unit, dtype=torch.float32)
        return self.refilled(weight, dtype, _nibbles(codes), scale=swizzle(blocks), per_tensor_scale=unit)

    def weight_bytes(self, rows: int, columns: int) -> int:
        return rows * columns // 2 + swizzled_bytes(rows, columns // 16) + 4


@method("torchao_nvfp4_w4a4", BACKEND, "NVFP4 weights and activations; needs the RTX 50 series", 4.5)
@dataclass(frozen=True)
class Nvfp4Dynamic(Nvfp4WeightOnly):
    fast_on = staticmethod(hardware.microscaled_product)
    substitute = "torchao_nvfp4_w4a16"

    def missing_support(self, device: torch.device) -> str | None:
        return missing_capability(device, (10, 0))

    def activations(self, ao: Any) -> Any:
        return ao.QuantizeTensorToNVFP4Kwargs(
            use_dynamic_per_tensor_scale=True, use_triton_kernel=False, is_swizzled_scales=True
        )


@method("torchao_8da4w", BACKEND, "int4 weights in groups, int8 activations, as ExecuTorch runs them", 4.25)
@dataclass(frozen=True)
class Int8DynamicInt4(GroupedInt4):
    fast_on = staticmethod(hardware.integer_cpu)
    takes_calibration = True

    scale_search: bool = search_option()

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        utils = require("torchao.quantization.utils")
        codes, scales, _ = utils.group_quantize_tensor_symmetric(weight.float(), 4, self.group_size, torch.float32)
        return Packed(GROUPED_INT4, shape_of(weight), dtype, pack_nibbles(codes, high_first=False), {"scale": scales})

    def solve_with(self, solver: Solver, weight: Tensor, dtype: torch.dtype) -> Packed:
        rounded = solver(weight, Integers(self.group_size, -8, 7))
        return Packed(GROUPED_INT4, shape_of(weight), dtype, _nibbles(rounded.levels), {"scale": rounded.by_row()})
