"""The base class of the quantizers for transformers and diffusers."""

from typing import Any

from torch import nn

from ..checkpoints.loading import align_mapped
from ..dialects.base import dtype_name
from ..layers import ModuleSlots, QuantLinear
from ..tensor import as_parameter, to_float
from .config import SharedConfig
from .receivers import WeightReceiver


class SharedQuantizer:
    quantization_config: Any
    loading: WeightReceiver | None = None
    """Receives the weights while `from_pretrained` runs, and is None otherwise."""
    is_trainable = True
    """The model can be trained with adapters. The quantized weights themselves are frozen."""
    is_compileable = True
    _device_map: dict[str, Any] | None = None

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """Both libraries call this with the user's device_map, and again once they have worked out one for "auto"."""
        if isinstance(device_map, dict):
            self._device_map = device_map
            if self.loading is not None:
                self.loading.device_map = device_map

    def _start(self, loading: WeightReceiver) -> None:
        self.loading = loading
        self.validate_environment(device_map=self._device_map)

    def _finish(self, model: Any) -> SharedConfig:
        """Complete the load, and give the config for the model to keep."""
        assert self.loading is not None
        self.loading.finish()
        self.loading = None
        align_mapped(model)
        self.quantization_config = self.quantization_config.of_loaded_model(dtype_name(model.dtype))
        return self.quantization_config

    def _dequantize(self, model: nn.Module, dtype: Any = None) -> nn.Module:
        slots = ModuleSlots(model)
        for layer in [module for module in model.modules() if isinstance(module, QuantLinear)]:
            plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            plain.weight, plain.bias = as_parameter(to_float(layer.weight, dtype or layer.weight.dtype)), layer.bias
            slots.replace(layer, plain)
        return model
