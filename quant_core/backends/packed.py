"""The backend that all built-in methods share. A method only has to turn a matrix into a `Packed`."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from .. import state
from ..devices import CPU, Device, on_device_or_cpu, usable
from ..errors import UnavailableError
from ..layers import QuantLinear, has_bias
from ..libraries import require
from ..packed import Packed
from ..registry import register_quant_method
from ..solvers.error_feedback import Inputs, UnusableStatistics, with_feedback
from ..solvers.scale_search import Solver, search
from ..tensor import as_parameter, to_float, wrap
from .base import BackendConfig, QuantBackend, option

M = TypeVar("M", bound="type[Method]")
T = TypeVar("T")
COMPUTE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
CALIBRATED = "calibrated"
NOT_CALIBRATED = "not calibrated: the method takes no calibration"
logger = logging.getLogger("quant_core")


@dataclasses.dataclass(frozen=True)
class Method(BackendConfig):
    """A layout and a solver. The dataclass fields are its options."""

    name: ClassVar[str]
    sides: ClassVar[tuple[int, int]] = (1, 1)
    """The outputs and the inputs must be multiples of these."""
    substitute: ClassVar[str] = "comfy_kitchen_int8_w8a8"
    """The nearest method that runs everywhere."""
    narrows: ClassVar[bool] = False
    """Stored for ComfyUI's own loader, under `weight` but at half the width."""
    takes_calibration: ClassVar[bool] = False
    """Given a calibration, `solve_with` gets the error feedback solver."""

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        """Pack a matrix without changing it. `dtype` is the one that the result presents."""
        raise NotImplementedError

    def solve_with(self, solver: Solver, weight: Tensor, dtype: torch.dtype) -> Packed:
        """The same layout as `solve` gives, with the codes and scales that one of the project's solvers chooses."""
        raise NotImplementedError

    def weight_bytes(self, rows: int, columns: int) -> int:
        raise NotImplementedError

    def multiples(self) -> tuple[int, int]:
        return self.sides

    def lacks(self, device: torch.device) -> str | None:
        """What the device would need, if the method's library refuses it."""
        return None

    def drawback(self, columns: int) -> str:
        """What a layer of this many inputs loses that others do not, for a warning."""
        return ""

    def pack(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        return self._pack(search if getattr(self, "scale_search", False) else None, weight, dtype)

    def pack_calibrated(self, weight: Tensor, dtype: torch.dtype, inputs: Inputs | None) -> tuple[Packed, str]:
        """Pack with error feedback. The note is `CALIBRATED`, or else says what was done instead, and why."""
        if not self.takes_calibration:
            return self.pack(weight, dtype), NOT_CALIBRATED
        try:
            if inputs is None:
                raise UnusableStatistics("the layer saw no input")
            return self._pack(functools.partial(with_feedback, inputs), weight, dtype), CALIBRATED
        except UnusableStatistics as problem:
            note = f"scale search only: {problem}"
        return self._pack(search, weight, dtype), note

    def _pack(self, solver: Solver | None, weight: Tensor, dtype: torch.dtype) -> Packed:
        with torch.no_grad():
            weight = weight.contiguous()
            packed = self.solve(weight, dtype) if solver is None else self.solve_with(solver, weight, dtype)
        options, settings = dataclasses.asdict(self), dict(packed.settings)
        if options.pop("float_activations", False):  # Recorded only when on, as older releases would refuse it.
            options["float_activations"] = settings["full_precision"] = True
        return dataclasses.replace(packed, settings=settings, method=self.name, options=options)


def search_option() -> Any:
    """The field `scale_search`. Each method declares it itself, so that it comes after the method's older options."""
    return option(False, "Try several scales for each block and keep the best. Less error, but slower to pack.")


def float_activations_option() -> Any:
    """The field `float_activations`, which a file stores as ComfyUI's `full_precision_matrix_mult`."""
    return option(False, "Do not round the layer's input. Less error, but it saves only memory, and no time.")


def method(name: str, backend: str, label: str) -> Callable[[M], M]:
    def register(cls: M) -> M:
        cls.name = name
        register_quant_method(name, backend, cls.from_kwargs, label)
        return cls

    return register


class PackedBackend(QuantBackend):
    config: Method
    library: ClassVar[str] = ""

    def capabilities(self) -> dict[str, bool]:
        return super().capabilities() | {"is_serializable": True, "is_differentiable": True, "is_compileable": True}

    def validate_environment(self) -> None:
        if self.library:
            require(self.library)
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())] or [CPU]
        if all(self.config.lacks(device) for device in devices):
            self.validate_device(devices[0])

    def validate_device(self, device: torch.device) -> None:
        if lacking := self.config.lacks(device):
            raise UnavailableError(
                f"{self.config.name} cannot run on {device}: it needs {lacking}. "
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
        return self._create(linear, compute_device, model_device, lambda *args: (self.config.pack(*args), ""))[0]

    def create_calibrated_linear(
        self, linear: nn.Linear, inputs: Inputs | None, compute_device: Device = None, model_device: Device = None
    ) -> tuple[QuantLinear, str]:
        """A new layer, and the note of `Method.pack_calibrated`."""
        solve = functools.partial(self.config.pack_calibrated, inputs=inputs)
        return self._create(linear, compute_device, model_device, solve)

    def _create(
        self,
        linear: nn.Linear,
        compute_device: Device,
        model_device: Device,
        solve: Callable[[Tensor, torch.dtype], tuple[Packed, str]],
    ) -> tuple[QuantLinear, str]:
        weight = linear.weight.detach()
        target = usable(model_device) or weight.device
        dtype = weight.dtype if weight.dtype.itemsize > 1 else torch.bfloat16
        working = dtype if dtype in COMPUTE_DTYPES else torch.float32

        def pack(device: torch.device) -> tuple[Packed, str]:
            packed, note = solve(weight.to(device).to(working), working)
            return dataclasses.replace(packed, dtype=dtype).to(target), note

        packed, note = _streamed(pack, usable(compute_device) or weight.device)
        return QuantLinear(wrap(packed), None if linear.bias is None else linear.bias.to(target), self.name), note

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
            _streamed(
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


def _streamed(work: Callable[[torch.device], T], device: torch.device) -> T:
    result, note = on_device_or_cpu(work, device)
    if note:
        logger.warning("Quant Core: a layer was %s.", note)
    return result
