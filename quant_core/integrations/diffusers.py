"""The quantizer for diffusers, used as `from_pretrained(..., quantization_config=QuantCoreConfig("w4a8"))`."""

import importlib
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from diffusers.utils import is_transformers_available
from torch import Tensor, nn

from ..dialects.base import float_dtype
from ..errors import QuantError, some
from .config import QuantMethod, SharedConfig
from .quantizer import SharedQuantizer
from .receivers import FloatWeightReceiver, SavedWeightReceiver
from .saved_folder import SavedFolder, flattened, open_folder

if is_transformers_available():  # A pipeline's text encoders are models of transformers.
    importlib.import_module(".transformers", __package__)


class QuantCoreConfig(SharedConfig, QuantizationConfigMixin):
    __doc__ = SharedConfig.__doc__


class QuantCoreQuantizer(SharedQuantizer, DiffusersQuantizer):
    is_serializable = True
    supports_parallel_loading = False
    """Each loading thread would hold a float layer in memory."""
    use_keep_in_fp32_modules = True
    _folder: SavedFolder | None = None

    def update_torch_dtype(self, torch_dtype: torch.dtype | None) -> Any:
        """A saved model computes as it did, unless another dtype is asked for."""
        saved = self.quantization_config.dtype
        return float_dtype(saved) if torch_dtype is None and saved and self.pre_quantized else torch_dtype

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        """Open a saved folder. `from_single_file` never calls this, so its file is treated as a float one."""
        if not self.pre_quantized:
            return loaded_keys
        self._folder = open_folder(checkpoint_files)
        return [*self._folder.packed, *self._folder.floats.values()]

    def _process_model_before_weight_loading(
        self, model: nn.Module, keep_in_fp32_modules: Sequence[str] = (), **kwargs: Any
    ) -> None:
        if self._folder is None:
            kept = [name for name, _ in model.named_modules() if {*name.split(".")} & {*keep_in_fp32_modules}]
            self._start(FloatWeightReceiver(model, self.quantization_config, kept))
            return
        expected = model.state_dict()
        if strays := [key for key in self._folder.packed if key not in expected]:
            raise QuantError(
                f"The model has no place for the quantized {some(strays)}. Check that the folder belongs to this "
                "model, and that any LoRA was fused and unloaded before it was saved."
            )
        self._start(SavedWeightReceiver(model, self._folder.packed))

    def get_special_dtypes_update(self, model: nn.Module, torch_dtype: torch.dtype) -> dict[str, Any]:
        """Give each weight's size for device_map="auto". accelerate reads only `itemsize`, which is a fraction here."""
        assert self.loading is not None
        sizes = self.loading.sizes
        return {key: SimpleNamespace(itemsize=sizes[key] / model.get_parameter(key).numel()) for key in sizes}

    def maybe_update_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """Take the quantized layers out of a shard. With a disk in its device_map, diffusers would keep them float."""
        if isinstance(self.loading, SavedWeightReceiver) and self._folder is not None:
            for key in list(self.loading.waiting):
                self.loading.take(key)
            floats = self._folder.floats
            return {floats[key]: value for key, value in state_dict.items() if key in floats}
        if isinstance(self.loading, FloatWeightReceiver):
            sizes = self.loading.sizes
            for key in filter(sizes.__contains__, state_dict):
                self.loading.take(key, state_dict[key])
            return {key: value for key, value in state_dict.items() if key not in sizes}
        return state_dict

    def check_if_quantized_param(
        self, model: nn.Module, param_value: Tensor, param_name: str, *args: Any, **kwargs: Any
    ) -> bool:
        return self.loading is not None and param_name in self.loading.sizes

    def create_quantized_param(self, *args: Any, **kwargs: Any) -> Any:
        """Only `from_single_file` calls this, because it renames its tensors after `maybe_update_state_dict`."""
        assert isinstance(self.loading, FloatWeightReceiver)
        _, value, key, device, *_ = args
        self.loading.device_map = {"": device}
        self.loading.take(key, value)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> nn.Module:
        self._folder = None
        model.register_to_config(quantization_config=self._finish(model))
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> nn.Module:
        settings = {name: value for name, value in model.config.items() if name != "quantization_config"}
        model._internal_dict = FrozenDict(settings)  # diffusers has no call that removes an entry.
        return super()._dequantize(model, dtype)

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Tensor], safe_serialization: bool = False
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        if not safe_serialization:
            raise QuantError("A quantized model needs the header of a safetensors file. Leave safe_serialization on.")
        if offloaded := [key for key, value in state_dict.items() if value.is_meta]:
            raise QuantError(f"diffusers cannot save {some(offloaded)} while offloaded. Save before offloading.")
        return flattened(state_dict)


# diffusers has no call to register a quantizer.
AUTO_QUANTIZATION_CONFIG_MAPPING[QuantMethod.QUANT_CORE.value] = QuantCoreConfig
AUTO_QUANTIZER_MAPPING[QuantMethod.QUANT_CORE.value] = QuantCoreQuantizer
