"""The base class of the quantization configs for transformers and diffusers."""

import copy
from collections.abc import Iterator
from enum import Enum
from typing import Any

from ..backends import PackedBackend
from ..calibration import Calibration
from ..config import MixedQuantizeConfig, QuantizeConfig
from ..errors import QuantError
from ..registry import DEFAULT_METHOD
from ..support.devices import Device, usable

_FIELDS = ("method", "target_modules", "exclude_modules", "backend_config_kwargs")


class QuantMethod(str, Enum):
    """The `quant_method` in a config.json. diffusers needs it to be a member of an enum."""

    QUANT_CORE = "quant_core"


class SharedConfig:
    """The `quantization_config` of `from_pretrained`.

    `method` is a method's name, a `QuantizeConfig` or a `MixedQuantizeConfig`. The layers that the model's preset
    protects, or that the model keeps in float32, are quantized only if `target_modules` names them. Each weight is
    quantized on `compute_device`, or else on the device that it is loaded to.
    """

    quant_method: Any = QuantMethod.QUANT_CORE

    def __init__(
        self,
        method: str | QuantizeConfig | MixedQuantizeConfig = DEFAULT_METHOD,
        calibration: Calibration | None = None,
        compute_device: Device = None,
    ) -> None:
        given = method if isinstance(method, QuantizeConfig | MixedQuantizeConfig) else QuantizeConfig(method)
        configs = given.configs if isinstance(given, MixedQuantizeConfig) else [given]
        if given.mode != "dynamic" or given.load_prequantized:
            raise QuantError(
                "QuantCoreConfig accepts neither dequant_once nor load_prequantized. In place of dequant_once, call "
                "dequantize() on the loaded model. To open a saved folder, pass no config at all."
            )
        if others := [config.method for config in configs if not isinstance(config.backend, PackedBackend)]:
            raise QuantError(
                f"The backend of {others[0]} makes layers of its own, so it cannot quantize a model while it is read. "
                "Load the float model, and call the config's quantize_model."
            )
        if calibration is not None and not isinstance(calibration, Calibration):
            raise QuantError(
                f"The calibration must come from calibrate or load_calibration, not be a {type(calibration).__name__}."
            )
        self.configs = [{name: copy.deepcopy(getattr(config, name)) for name in _FIELDS} for config in configs]
        self.calibration, self.compute_device = calibration, usable(compute_device)
        self.dtype: str | None = None
        """The dtype of the loaded model. The config.json of diffusers has no other place for it."""

    def recipe(self) -> MixedQuantizeConfig:
        return MixedQuantizeConfig([QuantizeConfig(**fields) for fields in self.configs])

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method.value, "configs": copy.deepcopy(self.configs), "dtype": self.dtype}

    to_diff_dict = to_dict

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """The methods are not looked up, because a saved folder opens even where one of them is not registered."""
        if "configs" not in config_dict:
            raise QuantError("This quantization_config lacks its `configs`. Pass a QuantCoreConfig in place of a dict.")
        config = cls()
        config.configs, config.dtype = config_dict["configs"], config_dict.get("dtype")
        return (config, kwargs) if return_unused_kwargs else config

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __deepcopy__(self, memo: dict[int, Any]) -> "SharedConfig":
        """Both libraries copy their configs. A calibration may take gigabytes, and is never changed."""
        twin = copy.copy(self)
        twin.configs = copy.deepcopy(self.configs)
        return twin

    def of_loaded_model(self, dtype: str) -> "SharedConfig":
        """The copy that a model keeps, which does not hold the calibration in memory."""
        twin = copy.deepcopy(self)
        twin.calibration, twin.dtype = None, dtype
        return twin
