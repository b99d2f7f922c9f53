"""The layer classes that ComfyUI builds a model from. They allocate nothing, and accept packed weights."""

from collections.abc import Callable, Iterable
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn

from quant_core.checkpoints.opening import packed_if_fp8
from quant_core.comfy_format.components import TEXT_ENCODER
from quant_core.comfy_format.modules import has_stock_forward
from quant_core.layers import fitted
from quant_core.tensor import as_parameter, is_packed, to_float

from ..runtime.host_layers import Bank, PackedBank, PackedLinear, packed_layer
from .lazy_weights import set_lazy_weight
from .module_shapes import is_placeholder, no_memory

_COPIED_BYTES = 64 << 20
_TRIMMED_ROWS = ((262144,), (262208,))
"""llama.cpp may drop the rows that pad Gemma 3's token table. No text has those tokens."""


def is_too_large_to_copy(tensors: Iterable[Tensor]) -> bool:
    """Return whether the float matrices should stay memory-mapped, which lets a model exceed RAM until quantized."""
    return sum(tensor.nbytes for tensor in tensors if tensor.ndim > 1 and not is_packed(tensor)) > _COPIED_BYTES


class LoadLog:
    """Holds a load's settings, and collects torch's missing and unexpected keys, which ComfyUI only logs."""

    def __init__(self, lazy: bool = False, in_place: bool = False) -> None:
        self.lazy = lazy
        """Whether float Linear weights are left in their file."""
        self.in_place = in_place
        """Whether a matrix in half precision stays as the file has it. Its layer then casts it at each use."""
        self.loads: dict[int, tuple[list[str], list[str]]] = {}

    def missing(self) -> list[str]:
        return [key for missing, _ in self.loads.values() for key in missing]

    def unexpected(self) -> list[str]:
        return [key for _, unexpected in self.loads.values() for key in unexpected]


class DeferredLayer(nn.Module):
    """A layer that is built on the meta device, and then takes the checkpoint's tensors without copying them."""

    weight: Any
    log: LoadLog
    is_empty = True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return self if self.is_empty else super()._apply(fn, recurse)

    def _load_from_state_dict(self, tensors: dict[str, Any], prefix: str, *rest: Any) -> None:
        missing, unexpected = self.log.loads[id(rest[2])] = rest[2], rest[3]
        names = [name for name, parameter in self._parameters.items() if parameter is not None]
        unexpected += [key for key in tensors if key.startswith(prefix) and key.removeprefix(prefix) not in names]
        given = [name for name in names if prefix + name in tensors and not is_placeholder(tensors[prefix + name])]
        missing += [prefix + name for name in names if name not in given]
        # ComfyUI would allocate a missing weight, even one that is never used.
        if "weight" not in given and self.weight.is_meta:
            self._parameters["weight"] = as_parameter(no_memory(self.weight))
        is_table = isinstance(self, nn.Embedding)
        # Other tables, and layers with a forward of their own, read their weight directly.
        has_own_use = not isinstance(self, Bank) and not has_stock_forward(self)
        stays_packed = TEXT_ENCODER.is_token_table(prefix.rstrip(".")) if is_table else not has_own_use
        for name in given:
            current, value = getattr(self, name), tensors[prefix + name]
            shape = tuple(current.shape)
            if is_table and (value.shape[:1], shape[:1]) == _TRIMMED_ROWS:
                shape = (len(value), shape[1])
            value = fitted(packed_if_fp8(value) if stays_packed else value, shape, prefix + name)
            if is_packed(value) and not stays_packed:
                value = to_float(value, value.dtype)
            if self.log.lazy and name == "weight" and isinstance(self, nn.Linear) and not is_packed(value):
                set_lazy_weight(self, value, value.dtype if current.dtype.itemsize == 1 else current.dtype)
                self.is_empty = False
                continue
            # ComfyUI may store a model in fp8, but a packed weight cannot have fp8 as its dtype.
            keep_dtype = is_packed(value) and current.dtype.itemsize == 1
            is_half = name == "weight" and not is_packed(value) and value.dtype in (torch.float16, torch.bfloat16)
            if is_half and current.dtype.itemsize > 1 and self.log.in_place:
                keep_dtype = True
                if current.dtype == torch.float32:  # DynamicVRAM would otherwise hold the weight in float32.
                    self.weight_comfy_model_dtype = value.dtype
            self._parameters[name] = as_parameter(value, dtype=None if keep_dtype else current.dtype)
            self.is_empty = False
        if is_packed(self.weight) and is_table:
            packed_layer(self, self.weight)
        elif is_packed(self.weight):
            self.__class__ = PackedBank if isinstance(self, Bank) else PackedLinear


def operations(own_log: LoadLog) -> type:
    """Return the class to pass to ComfyUI's loaders as `custom_operations`."""

    class Operations(comfy.ops.manual_cast):
        class Linear(DeferredLayer, comfy.ops.manual_cast.Linear):
            log = own_log

            def __init__(
                self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
            ) -> None:
                super().__init__(in_features, out_features, bias, "meta", dtype)

        class Embedding(DeferredLayer, comfy.ops.manual_cast.Embedding):
            log = own_log

            def __init__(self, *args: Any, device: Any = None, **kwargs: Any) -> None:
                super().__init__(*args, device="meta", **kwargs)

        class MoEExperts(DeferredLayer, Bank):
            log = own_log

            def __init__(
                self,
                num_experts: int,
                in_features: int,
                out_features: int,
                bias: bool = True,
                device: Any = None,
                dtype: Any = None,
            ) -> None:
                weight = torch.empty(num_experts, out_features, in_features, dtype=dtype, device="meta")
                super().__init__(weight, weight[..., 0] if bias else None)

    return Operations
