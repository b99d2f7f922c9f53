"""The backend that all built-in methods share. A method only has to turn a matrix into a `Packed`."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from ..checkpoints import state
from ..comfy_format.modules import has_bias
from ..errors import QuantError, UnavailableError
from ..layers import QuantLinear
from ..layouts import PRE_SCALE
from ..packed import Packed
from ..registry import QUANT_BACKENDS, register_quant_method
from ..solvers.balancing import SCALE_DTYPE, column_scales
from ..solvers.gptq import gptq
from ..solvers.grids import Grid, Rounded
from ..solvers.hessians import Hessian, Rounding, ScaledHessian, UnusableStatistics
from ..solvers.row_feedback import for_unit_rows
from ..solvers.scale_search import Solver, search
from ..support.devices import CPU, Device, on_device_or_cpu, usable
from ..support.libraries import require
from ..support.precision import without_tf32
from ..tensor import as_parameter, is_plain, to_float, wrap
from .base import BackendConfig, QuantBackend, option

M = TypeVar("M", bound="type[Method]")
T = TypeVar("T")
COMPUTE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
logger = logging.getLogger("quant_core")


@dataclasses.dataclass(frozen=True)
class Method(BackendConfig):
    """A quantization method: a layout and a solver. The dataclass fields are its options."""

    name: ClassVar[str]
    summary: ClassVar[str]
    layout: ClassVar[str] = ""
    """The layout's name. It must be set only if that layout has `changes_stock_width`."""
    fast_on: ClassVar[Any] = None
    """A check from `kernels.hardware` that says what a device lacks to run the method fast, or None if unknown."""
    is_fp8: ClassVar[bool] = False
    """Whether the method stores fp8, and so gains nothing on a layer that is already scaled fp8."""
    sides: ClassVar[tuple[int, int]] = (1, 1)
    """A layer's numbers of outputs and of inputs must be multiples of these."""
    substitute: ClassVar[str] = "comfy_kitchen_int8_w8a8"
    """The most similar method that runs on every device."""
    takes_calibration: ClassVar[bool] = False
    """Whether the method uses a calibration, in which case `solve_with` gets the GPTQ solver."""
    requires_calibration: ClassVar[bool] = False
    """Whether the method is fitted to a layer's inputs, and so cannot quantize a weight without a calibration."""

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        """Quantize a matrix without modifying it. `dtype` is the dtype that the packed weight reports."""
        raise NotImplementedError

    def solve_with(self, solver: Solver, weight: Tensor, dtype: torch.dtype) -> Packed:
        """Quantize to the same layout as `solve`, with the codes and scales that the given solver chooses."""
        raise NotImplementedError

    def weight_bytes(self, rows: int, columns: int) -> int:
        raise NotImplementedError

    def empty(self, shape: tuple[int, int], dtype: torch.dtype) -> Packed:
        """Return a packed weight of meta tensors. Scalars stay real, since a file's header may hold their values."""
        packed = self.pack(torch.ones(shape, dtype=dtype, device=CPU), dtype)
        return packed.map(lambda part: part.to("meta") if part.ndim else part)

    def multiples(self) -> tuple[int, int]:
        return self.sides

    def missing_support(self, device: torch.device) -> str | None:
        """Name what the device lacks if the method's library refuses to run on it, or return None."""
        return None

    def drawback(self, columns: int) -> str:
        """Describe, for a warning, any disadvantage for a layer with this many inputs."""
        return ""

    def objection(self, inputs: Hessian | None) -> str | None:
        """Return why the method cannot quantize a layer with this Hessian, and what would help, or None if it can."""
        return None

    def require_statistics(self, layer: str, inputs: Hessian | None) -> None:
        if objection := self.objection(inputs):
            raise QuantError(f"{self.name} cannot quantize {layer}: {objection}")

    def pack(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        solver = search if getattr(self, "scale_search", False) else None
        return self._pack(solver, weight, dtype, self._column_scales(weight))

    def pack_calibrated(self, weight: Tensor, dtype: torch.dtype, inputs: Hessian | None) -> tuple[Packed, Rounding]:
        """Quantize with GPTQ if possible. The second result says whether GPTQ ran, or why it did not."""
        if not self.takes_calibration:
            return self.pack(weight, dtype), Rounding.NOT_CALIBRATED
        note, scales = Rounding.NO_INPUT, self._column_scales(weight)
        if inputs is not None:
            outputs = (
                for_unit_rows(inputs.outputs, weight if scales is None else weight / scales) if inputs.outputs else None
            )
            solver = functools.partial(
                gptq, inputs if scales is None else ScaledHessian(inputs, scales), outputs=outputs
            )
            try:
                return self._pack(solver, weight, dtype, scales), Rounding.CALIBRATED
            except UnusableStatistics as problem:
                note = problem.args[0]
        return self._pack(search, weight, dtype, scales), note

    @property
    def is_balanced(self) -> bool:
        return getattr(self, "balance_columns", False)

    def _column_scales(self, weight: Tensor) -> Tensor | None:
        return column_scales(weight.detach()) if self.is_balanced else None

    def column_scale_bytes(self, columns: int) -> int:
        return SCALE_DTYPE.itemsize * columns if self.is_balanced else 0

    def _pack(self, solver: Solver | None, weight: Tensor, dtype: torch.dtype, scales: Tensor | None) -> Packed:
        with torch.no_grad(), without_tf32():
            weight = (weight if scales is None else weight / scales.float()).contiguous()
            packed = self.solve(weight, dtype) if solver is None else self.solve_with(solver, weight, dtype)
        options, settings, parts = dataclasses.asdict(self), dict(packed.settings), dict(packed.parts)
        # These two options are recorded only when they are on, because older releases would refuse them.
        if options.pop("float_activations", False):
            options["float_activations"] = settings["full_precision"] = True
        options.pop("balance_columns", None)
        if scales is not None:
            options["balance_columns"], parts[PRE_SCALE] = True, scales
        return dataclasses.replace(packed, parts=parts, settings=settings, method=self.name, options=options)


@dataclasses.dataclass(frozen=True)
class GridMethod(Method):
    """A method defined by a grid and an encoder, from which its size, scale search and calibration all follow."""

    takes_calibration = True

    def grid(self, columns: int) -> Grid:
        raise NotImplementedError

    def rotation(self, columns: int) -> int:
        return 0

    def encode(self, rounded: Rounded, dtype: torch.dtype) -> Packed:
        """Turn levels and scales into the layout's bytes. It must also work on meta tensors."""
        raise NotImplementedError

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        return self.solve_with(search, weight, dtype)

    def solve_with(self, solver: Solver, weight: Tensor, dtype: torch.dtype) -> Packed:
        return self.encode(solver(weight, self.grid(weight.shape[1]), self.rotation(weight.shape[1])), dtype)

    def weight_bytes(self, rows: int, columns: int) -> int:
        return _encoded_bytes(self, rows, columns)


@functools.lru_cache(maxsize=1024)
def _encoded_bytes(config: GridMethod, rows: int, columns: int) -> int:
    levels = torch.empty(rows, columns, dtype=torch.float32, device="meta")
    scales = levels.new_empty(1, rows * columns // config.grid(columns).group_size)
    return config.encode(Rounded(levels, scales), torch.bfloat16).nbytes


def as_source(weight: Tensor, device: torch.device) -> Tensor:
    """Prepare a weight for a method: in its own dtype if that is in `COMPUTE_DTYPES`, and otherwise as float32."""
    is_ready = is_plain(weight) and weight.dtype in COMPUTE_DTYPES
    return weight.detach().to(device) if is_ready else to_float(weight, torch.float32, device)


def search_option() -> Any:
    """The field `scale_search`. Each method declares it itself, so that it comes after the method's older options."""
    return option(
        False, "Try several scales for each block and keep the best. Less error, but quantizing takes longer."
    )


def float_activations_option() -> Any:
    """The field `float_activations`, which a file stores as ComfyUI's `full_precision_matrix_mult`."""
    return option(
        False, "Quantize only the weights, not the activations. Less error, but it then saves only VRAM, not time."
    )


def balance_option() -> Any:
    """The field `balance_columns`. The scales are stored as ComfyUI's `pre_quant_scale`."""
    return option(
        False,
        "Scale each input column so that all columns of the weight are equally large. Less error where they differ, "
        "but the saved file opens only with this pack.",
    )


def method(name: str, backend: str, label: str, bits: float | None = None) -> Callable[[M], M]:
    """Register a `Method`. `bits` is its bits per weight with the default options."""

    def register(cls: M) -> M:
        cls.name, cls.summary = name, label
        shown = label if bits is None else f"{bits} bits: {label}"
        register_quant_method(
            name, backend, cls.from_kwargs, shown, getattr(QUANT_BACKENDS.get(backend), "priority", 100)
        )
        return cls

    return register


class PackedBackend(QuantBackend):
    """The backend for a `Method`. A subclass names the library that it needs and its place in the method list."""

    config: Method
    library: ClassVar[str] = ""
    priority: ClassVar[int] = 100
    """The place of its methods in the method list, lowest first. Those that ComfyUI itself can open come first."""

    def capabilities(self) -> dict[str, bool]:
        always = dict.fromkeys(("is_serializable", "is_differentiable", "is_compileable"), True)
        return always | {"requires_calibration": getattr(self.config, "requires_calibration", False)}

    def validate_environment(self) -> None:
        if self.library:
            require(self.library)
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())] or [CPU]
        if all(self.config.missing_support(device) for device in devices):
            self.validate_device(devices[0])

    def validate_device(self, device: torch.device) -> None:
        if missing := self.config.missing_support(device):
            raise UnavailableError(
                f"{self.config.name} cannot run on {device}: it needs {missing}. "
                f"The nearest method that runs here is {self.config.substitute}."
            )

    def unfit(self, shape: tuple[int, int]) -> str | None:
        for side, multiple, word in zip(shape, self.config.multiples(), ("outputs", "inputs"), strict=True):
            if side == 0 or side % multiple:
                return f"{self.config.name} needs a multiple of {multiple} {word}, not {side}"
        return None

    def weight_bytes(self, shape: tuple[int, int], dtype: torch.dtype) -> int:
        return self.config.weight_bytes(*shape)

    def create_quantized_linear(
        self, linear: nn.Linear, compute_device: Device = None, model_device: Device = None
    ) -> QuantLinear:
        weight, target = linear.weight, usable(model_device) or linear.weight.device
        dtype = weight.dtype if weight.dtype in COMPUTE_DTYPES else torch.bfloat16
        device = usable(compute_device) or weight.device
        return self.around(
            wrap(_or_on_cpu(lambda on: self.config.pack(as_source(weight, on), dtype), device)), linear, target
        )

    def around(self, packed: Tensor, linear: nn.Linear, device: torch.device) -> QuantLinear:
        """Build the layer that replaces `linear`, with this packed weight."""
        weight = as_parameter(packed, device, linear.weight.dtype if linear.weight.dtype.itemsize > 1 else None)
        return QuantLinear(weight, None if linear.bias is None else linear.bias.to(device), self.name)

    def create_quantized_linear_shell(self, linear: nn.Linear, compute_dtype: torch.dtype) -> QuantLinear:
        weight = torch.empty(linear.out_features, linear.in_features, dtype=compute_dtype, device="meta")
        return QuantLinear(weight, weight.new_empty(len(weight)) if has_bias(linear) else None, self.name)

    def dequantize_to_linear(
        self, module: nn.Linear, compute_dtype: torch.dtype, compute_device: Device = None, model_device: Device = None
    ) -> nn.Linear:
        weight = module.loaded_weight() if isinstance(module, QuantLinear) else module.weight
        target = usable(model_device) or weight.device
        plain = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
        plain.weight = as_parameter(
            _or_on_cpu(
                lambda device: to_float(weight, compute_dtype, device).to(target),
                usable(compute_device) or weight.device,
            )
        )
        if module.bias is not None:
            plain.bias = as_parameter(module.bias, target, compute_dtype)
        return plain

    def quantized_linear_classes(self) -> tuple[type, ...]:
        return (QuantLinear,)

    def is_quantized_linear(self, module: nn.Module) -> bool:
        return isinstance(module, QuantLinear) and module.backend_name == self.name

    def flatten_state_dict(self, state_dict: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
        return state.flatten(state_dict)

    def unflatten_state_dict(self, state_dict: Mapping[str, Tensor], metadata: Mapping[str, str]) -> dict[str, Tensor]:
        return state.unflatten(state_dict, metadata)


def _or_on_cpu(work: Callable[[torch.device], T], device: torch.device) -> T:
    result, note = on_device_or_cpu(work, device)
    if note:
        logger.warning("Quant Core: a layer was %s. That only takes longer, so there is nothing to do.", note)
    return result
