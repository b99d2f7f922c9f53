"""The quantizer for transformers, used as `from_pretrained(..., quantization_config=QuantCoreConfig("w4a8"))`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    build_glob_alternation,
    dot_natural_key,
    rename_source_key,
)
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..errors import QuantError
from ..tensor import is_packed
from .config import QuantMethod, SharedConfig
from .quantizer import SharedQuantizer
from .receivers import FloatWeightReceiver, SavedWeightReceiver
from .saved_folder import flattened, open_folder

_PART = "quant_core_part"
"""While a folder is opened, every tensor of a packed weight goes by this name."""


@register_quantization_config(QuantMethod.QUANT_CORE.value)
class QuantCoreConfig(SharedConfig, QuantizationConfigMixin):
    __doc__ = SharedConfig.__doc__


class _Step(ConversionOps):
    """A step of transformers' loader. It sets the layer's weight itself, and so hands none back."""

    def __init__(self, quantizer: "QuantCoreQuantizer") -> None:
        self.hf_quantizer = quantizer

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Step":
        """transformers copies a step for each layer, which must not copy the model with it."""
        return self


class _Quantize(_Step):
    """The step that quantizes each float weight as it is read."""

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        quantizer, left = self.hf_quantizer, {}
        assert isinstance(quantizer.loading, FloatWeightReceiver)
        for key, given in input_dict.items():
            value = given[0] if isinstance(given, list) else given
            if key not in quantizer.loading.sizes or quantizer.loading.device_of(key) == "disk":
                left[key] = value  # transformers notes where a weight for the disk lies, and `finish` reads it there.
                continue
            try:
                if quantizer.failure is None:
                    quantizer.loading.take(key, value)
            except QuantError as error:
                quantizer.failure = error
            if quantizer.failure is not None:
                quantizer.loading.skip(key)
            kwargs["missing_keys"].discard(key)
        return left


class _Open(_Step):
    """The step that fills a layer with its packed weight from a saved folder."""

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        assert isinstance(self.hf_quantizer.loading, SavedWeightReceiver)
        self.hf_quantizer.loading.take(kwargs["full_layer_name"])
        kwargs["missing_keys"].discard(kwargs["full_layer_name"])
        return {}


class _RenamingByTable(WeightRenaming):
    def __init__(self, table: Mapping[str, str]) -> None:
        super().__init__(_PART, _PART)
        self.table = table

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.table.get(source_key, source_key), None


def _renamed(keys: Sequence[str], renamings: list[Any], **context: Any) -> dict[str, str]:
    """Rename the keys in the order that transformers uses, because some of its renamings depend on the order."""
    return {key: rename_source_key(key, renamings, [], **context)[0] for key in sorted(keys, key=dot_natural_key)}


def _kept_in_float(model: Any) -> list[str]:
    patterns = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    if not patterns:
        return []
    matcher = build_glob_alternation(patterns)[0]
    return [name for name, _ in model.named_modules() if matcher.search(f"{name}.weight")]


@register_quantizer(QuantMethod.QUANT_CORE.value)
class QuantCoreQuantizer(SharedQuantizer, HfQuantizer):
    failure: QuantError | None = None
    """transformers turns an error in a step into a line of its log, so the first one is raised after the load."""
    _shards: Sequence[str] | None = None
    _renamings: Sequence[WeightRenaming] = ()
    """The renamings from the published names of the model's tensors to the names of its modules."""

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        self._shards = checkpoint_files
        if not self.pre_quantized:
            tied = [key.removesuffix(".weight") for pair in model.all_tied_weights_keys.items() for key in pair]
            self._start(FloatWeightReceiver(model, self.quantization_config, _kept_in_float(model), tied))

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        if hasattr(model, "hf_quantizer"):  # The model is loaded, and these are for an adapter.
            return weight_conversions
        self._renamings = [step for step in weight_conversions if isinstance(step, WeightRenaming)]
        return self._open(model) if self.pre_quantized else weight_conversions

    def _open(self, model: Any) -> list[Any]:
        """The steps that open a saved folder. Its tensors were converted before saving, and are only renamed."""
        folder, expected = open_folder(self._shards), model.state_dict()
        keys = [*folder.packed, *folder.floats.values()]
        names = _renamed(keys, [*self._renamings], base_model_prefix=model.base_model_prefix, meta_state_dict=expected)
        names |= {key: key for key, name in names.items() if name not in expected and key in expected}
        self._start(
            SavedWeightReceiver(
                model, {names[key]: value for key, value in folder.packed.items() if names[key] in expected}
            )
        )
        table = {stored: names[key] for stored, key in folder.floats.items()}
        table |= {stored: names[key].removesuffix("weight") + _PART for stored, key in folder.parts.items()}
        return [_RenamingByTable(table), WeightConverter(_PART, "weight", [_Open(self)])]

    def param_needs_quantization(self, model: nn.Module, param_name: str, **kwargs: Any) -> bool:
        return self.loading is not None and param_name in self.loading.sizes

    def param_element_size(self, model: nn.Module, param_name: str, param: Tensor) -> float:
        if self.loading is not None and param_name in self.loading.sizes:
            return self.loading.sizes[param_name] / param.numel()
        return param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> nn.Module:
        if self.failure is not None:
            raise self.failure
        model.config.quantization_config = self._finish(model)
        model._weight_conversions = []  # Undoing a split or a permutation on saving would garble the codes.
        return model

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """The tensors under their published names, by which ComfyUI knows a model."""
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
            return None, {}
        tensors = model.state_dict()
        untied = remove_tied_weights_from_state_dict({k: v for k, v in tensors.items() if not is_packed(v)}, model)
        tensors = {key: value for key, value in tensors.items() if key in untied or is_packed(value)}
        used = [renaming for renaming in self._renamings if renaming.was_used()]
        published = _renamed(list(tensors), [renaming.reverse_transform() for renaming in reversed(used)])
        named = {}
        for key, value in tensors.items():
            name = key if is_packed(value) and not published[key].endswith(".weight") else published[key]
            named[name] = load_offloaded_parameter(model, key) if value.is_meta else value
        # Without Quant Core, transformers only warns about the unknown quant_method, so add a decoy that stops it.
        return flattened(named, with_decoy=True)
