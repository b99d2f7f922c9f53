"""Present a `Packed` weight as comfy-kitchen's `QuantizedTensor`, the class that ComfyUI knows how to stream.

The layout has a name of its own because ComfyUI skips a layer's `forward`, and so its LoRA, for its own int8 layout.
"""

import functools
import json
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from comfy_kitchen.tensor import BaseLayoutParams, QuantizedLayout, QuantizedTensor, register_layout_class
from torch import Tensor

from .errors import QuantError
from .layouts import decode
from .packed import Packed

LAYOUT_NAME = "QuantCoreLayout"
_SLOTS = ("scale", "part_1", "part_2", "part_3", "part_4", "part_5")
OUTSIDE_USES: ContextVar[set[int] | None] = ContextVar("outside_uses", default=None)
"""While it holds a set, each weight that is decoded or multiplied as a tensor, not by its layer, adds its `mark`."""


@dataclass(frozen=True)
class SlotParams(BaseLayoutParams):
    """ComfyUI moves only dataclass fields that are tensors, so each part takes a slot; `spec` holds the rest."""

    spec: str = ""
    part_1: Tensor | None = None
    part_2: Tensor | None = None
    part_3: Tensor | None = None
    part_4: Tensor | None = None
    part_5: Tensor | None = None
    transposed: bool = False
    """Only on the way from `weight.t()` to a product."""

    @property
    def mark(self) -> int:
        """The same for a weight's copies on every device, which all share the one string."""
        return id(self.spec)

    def note_use(self) -> None:
        if not torch.compiler.is_compiling() and (uses := OUTSIDE_USES.get()) is not None:
            uses.add(self.mark)

    def _tensor_fields(self) -> list[str]:
        return [slot for slot in _SLOTS if getattr(self, slot) is not None]

    def parts(self) -> list[Tensor]:
        return [getattr(self, slot) for slot in self._tensor_fields()]


class QuantCoreLayout(QuantizedLayout):
    Params = SlotParams

    @classmethod
    def quantize(cls, tensor: Tensor, **kwargs: Any) -> tuple[Tensor, SlotParams]:
        raise QuantError("A node tried to round a quantized weight again. Move that node before Quantize Model.")

    @classmethod
    def dequantize(cls, qdata: Tensor, params: SlotParams) -> Tensor:
        params.note_use()
        return decode(assemble(qdata, params.parts(), params.spec, params.orig_dtype), params.orig_dtype)

    @classmethod
    def get_plain_tensors(cls, qtensor: QuantizedTensor) -> tuple[Tensor, ...]:
        return (qtensor._qdata, *qtensor._params.parts())

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: SlotParams) -> dict[str, Tensor]:
        parts = assemble(qdata, params.parts(), params.spec, params.orig_dtype).parts
        return {"": qdata} | {f"_{name}": part for name, part in parts.items()}


register_layout_class(LAYOUT_NAME, QuantCoreLayout)


class SizedTensor(QuantizedTensor):
    """What `state_dict()` holds. ComfyUI sizes a model by `nbytes`, which in the base class omits the scales.

    The parameter itself cannot be of this class: ComfyUI pins `nbytes` bytes from the address of the codes.
    """

    @property
    def nbytes(self) -> int:
        return true_bytes(self)

    def data_ptr(self) -> NoReturn:
        """safetensors would read as many bytes from there as the float weight has."""
        raise QuantError(
            "A quantized weight has no plain bytes, so save_file and save_pretrained cannot write it. "
            "Use quant_core.save_quantized(model, path), or in ComfyUI Save Quantized Model."
        )

    def untyped_storage(self) -> NoReturn:
        self.data_ptr()

    def _copy_with(self, *args: Any, **kwargs: Any) -> "SizedTensor":
        """A clone, or a copy on another device, must refuse that too."""
        return sized(super()._copy_with(*args, **kwargs))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default and not isinstance(args[0], QuantizedTensor):
            return args[0].copy_(args[1].dequantize())  # A float layer is loading this weight.
        return super().__torch_dispatch__(func, types, args, kwargs)

    def detach(self) -> "SizedTensor":
        """nn.Parameter() insists that this keeps the class. ComfyUI's Control-LoRA makes Parameters of these."""
        return sized(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self._qdata, self._layout_cls, self._params)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SizedTensor":
        return sized(self.clone())


_parse = functools.lru_cache(maxsize=1024)(json.loads)


def assemble(codes: Tensor, parts: list[Tensor], spec: str, dtype: torch.dtype) -> Packed:
    layout, shape, names, settings, method, options = _parse(spec)
    return Packed(layout, tuple(shape), dtype, codes, dict(zip(names, parts, strict=True)), settings, method, options)


def wrap(packed: Packed) -> QuantizedTensor:
    packed = packed.map(Tensor.contiguous)
    if len(packed.parts) > len(_SLOTS):
        raise QuantError(f"A weight may have {len(_SLOTS)} parts beside its codes, not {list(packed.parts)}.")
    spec = json.dumps([packed.layout, packed.shape, list(packed.parts), packed.settings, packed.method, packed.options])
    fields: dict[str, Any] = {"spec": spec, "orig_dtype": packed.dtype, "orig_shape": packed.shape}
    fields.update(zip(_SLOTS, packed.parts.values(), strict=False))
    return QuantizedTensor(packed.codes, LAYOUT_NAME, SlotParams(**fields))


def is_packed(value: object) -> bool:
    """True for a weight that `unwrap` takes."""
    return isinstance(value, QuantizedTensor) and value._layout_cls == LAYOUT_NAME and not value._params.transposed


def unwrap(weight: QuantizedTensor) -> Packed:
    params = weight._params
    return assemble(weight._qdata, params.parts(), params.spec, params.orig_dtype)


def true_bytes(tensor: Tensor) -> int:
    """The memory that a tensor takes, with the scales of any tensor subclass."""
    if isinstance(tensor, QuantizedTensor):
        params = tensor._params
        return tensor._qdata.nbytes + sum(getattr(params, name).nbytes for name in params._tensor_fields())
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(true_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes


def sized(weight: QuantizedTensor) -> SizedTensor:
    return SizedTensor(weight._qdata, weight._layout_cls, weight._params)


def as_parameter(weight: Tensor, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Any:
    """A new frozen Parameter, over the same storage unless the device changes. Packed bytes ignore `dtype`."""
    if not isinstance(weight, QuantizedTensor):
        return torch.nn.Parameter(weight.detach().to(device=device, dtype=dtype), requires_grad=False)
    params = replace(weight._params, orig_dtype=dtype or weight.dtype)
    device = device or weight.device
    parameter = QuantizedTensor(weight._qdata.to(device), weight._layout_cls, params.to_device(device))
    # nn.Parameter() would detach: that copies the scales, and fails on a tensor made in inference mode.
    parameter._is_param = True
    return parameter


def to_float(weight: Tensor, dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    """The values of a float or quantized weight, as a tensor that the caller may change in place."""
    if isinstance(weight, QuantizedTensor):
        return as_parameter(weight, device, dtype).dequantize()
    return weight.detach().to(device=device).to(dtype=dtype, copy=True)


def is_plain(tensor: Tensor) -> bool:
    """False for any library's tensor subclass, whose values may not be what they seem."""
    return type(tensor) in (Tensor, torch.nn.Parameter)
