"""The base classes of backends and of their configs."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from ..errors import QuantError
from ..support.devices import Device
from ..tensor import true_bytes

C = TypeVar("C", bound="BackendConfig")


def option(default: Any, help: str, choices: tuple[Any, ...] = ()) -> Any:
    """Declare an option of a config. Workflows store options by position, so only ever append one."""
    return dataclasses.field(default=default, metadata={"help": help, "choices": choices})


class BackendConfig:
    """A base for dataclasses of options."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @classmethod
    def from_kwargs(cls: type[C], kwargs: Mapping[str, Any]) -> C:
        """Check the user's options. A value of None stands for the default."""
        fields = {field.name: field for field in dataclasses.fields(cls) if field.init}
        owner = getattr(cls, "name", cls.__name__)
        for name, value in kwargs.items():
            if name not in fields:
                valid = f"Its options are: {', '.join(fields)}." if fields else "It takes no options."
                raise QuantError(f"Unknown option {name!r} for {owner}. {valid}")
            if value is not None and (wanted := _expected(fields[name], value)):
                raise QuantError(f"The option {name} of {owner} must be {wanted}, not {value!r}.")
        return cls(**{name: value for name, value in kwargs.items() if value is not None})


def _expected(field: "dataclasses.Field[Any]", value: Any) -> str | None:
    """Describe what an invalid value should have been, or return None for a valid one."""
    if "choices" not in field.metadata:
        return None
    choices, kind = field.metadata["choices"], type(field.default)
    if choices:
        return None if type(value) is kind and value in choices else f"one of {', '.join(map(str, choices))}"
    if kind is float:
        return None if type(value) in (int, float) and 0 <= value < float("inf") else "a number of 0 or more"
    return None if type(value) is kind else "True or False" if kind is bool else f"of type {kind.__name__}"


class QuantBackend:
    """Subclass this and decorate it with `register_quant_backend`. It is built from its method's config."""

    name: ClassVar[str] = ""

    def __init__(self, config: Any = None) -> None:
        self.config = config

    def capabilities(self) -> dict[str, bool]:
        return dict.fromkeys(("is_serializable", "is_differentiable", "is_compileable", "requires_calibration"), False)

    def validate_environment(self) -> None:
        """Raise if a library is missing, or if nothing in this machine can run the method."""

    def validate_device(self, device: torch.device) -> None:
        """Raise if layers of this method cannot run on the device."""

    def unfit(self, shape: tuple[int, int]) -> str | None:
        """Return why a weight of this shape cannot be quantized, or None if it can."""
        return None

    def create_quantized_linear(
        self, linear: nn.Linear, compute_device: Device = None, model_device: Device = None
    ) -> nn.Linear:
        """Return a new quantized layer. The given layer is not changed."""
        raise NotImplementedError(f"The backend {self.name} cannot quantize.")

    def create_quantized_linear_shell(self, linear: nn.Linear, compute_dtype: torch.dtype) -> nn.Linear:
        raise NotImplementedError(f"The backend {self.name} cannot load pre-quantized weights.")

    def dequantize_to_linear(
        self, module: nn.Linear, compute_dtype: torch.dtype, compute_device: Device = None, model_device: Device = None
    ) -> nn.Linear:
        raise NotImplementedError(f"The backend {self.name} cannot dequantize.")

    def quantized_linear_classes(self) -> tuple[type, ...]:
        return ()

    def is_quantized_linear(self, module: nn.Module) -> bool:
        return isinstance(module, self.quantized_linear_classes())

    def flatten_state_dict(self, state_dict: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
        return dict(state_dict), {}

    def unflatten_state_dict(self, state_dict: Mapping[str, Tensor], metadata: Mapping[str, str]) -> dict[str, Tensor]:
        return dict(state_dict)

    def weight_bytes(self, shape: tuple[int, int], dtype: torch.dtype) -> int:
        """Return a weight's quantized size. This default quantizes a dummy weight, so override it with a formula."""
        sample = nn.Linear(shape[1], shape[0], bias=False, device="meta")
        sample.weight = nn.Parameter(torch.ones(shape, dtype=dtype), requires_grad=False)
        layer = self.create_quantized_linear(sample, None, None)
        return sum(map(true_bytes, layer.state_dict().values()))
