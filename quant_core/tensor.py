"""Wraps a `Packed` weight as comfy-kitchen's `QuantizedTensor`, the class that ComfyUI knows how to offload.

The layout is registered under a name of its own, because for its own int8 layout ComfyUI skips a layer's `forward`, and
with it our LoRA branch.
"""

import functools
import json
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from comfy_kitchen.tensor import BaseLayoutParams, QuantizedLayout, QuantizedTensor, register_layout_class
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .errors import QuantError
from .layouts import decode
from .layouts.merged import merge
from .layouts.stacked import as_packed
from .packed import Packed
from .support.subclasses import (
    BytesPerWeight,
    OpaqueAddress,
    ReadOnlyView,
    refuse_plain_bytes,
    refuse_write_to_view,
    written_by,
)

aten = torch.ops.aten
LAYOUT_NAME = "QuantCoreLayout"
_SLOTS = ("scale", "part_1", "part_2", "part_3", "part_4", "part_5")
OUTSIDE_USES: ContextVar[set[int] | None] = ContextVar("outside_uses", default=None)
"""While this holds a set, a weight adds its `mark` whenever code outside its layer decodes or multiplies it."""


@dataclass(frozen=True)
class SlotParams(BaseLayoutParams):
    """A packed weight's parts as dataclass fields, the only tensors that ComfyUI moves. `spec` is the rest as JSON."""

    spec: str = ""
    part_1: Tensor | None = None
    part_2: Tensor | None = None
    part_3: Tensor | None = None
    part_4: Tensor | None = None
    part_5: Tensor | None = None
    transposed: bool = False
    """True only for the result of `weight.t()`, on its way into a matrix multiplication."""

    @property
    def mark(self) -> int:
        """An id that is the same for a weight's copies on every device, because they share one `spec` string."""
        return id(self.spec)

    def note_use(self) -> None:
        if not torch.compiler.is_compiling() and (uses := OUTSIDE_USES.get()) is not None:
            uses.add(self.mark)

    def _tensor_fields(self) -> list[str]:
        return [slot for slot in _SLOTS if getattr(self, slot) is not None]

    def parts(self) -> list[Tensor]:
        return [getattr(self, slot) for slot in self._tensor_fields()]


class QuantCoreLayout(QuantizedLayout):
    """The one comfy-kitchen layout under which all of our layouts run. `spec` names the real one."""

    Params = SlotParams

    @classmethod
    def quantize(cls, tensor: Tensor, **kwargs: Any) -> tuple[Tensor, SlotParams]:
        raise QuantError(
            "A node of another pack tried to overwrite a quantized weight. Move the nodes that change weights, such "
            "as other packs' LoRA loaders, before the node that quantizes."
        )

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


@dataclass
class _Contents:
    """What a weight shares with its aliases, such as `weight.data`, so that a write to one is seen by all."""

    codes: Tensor
    params: Any


class PackedTensor(QuantizedTensor):
    """A `QuantizedTensor` that is safe in the hands of code that takes it for a float tensor.

    comfy-kitchen's own class applies a write to a decoded copy, and lets safetensors read a float weight's worth of
    bytes from the address of the codes. Here a write gives the weight new contents. It never changes the old bytes,
    which may be shared with another model or mapped from a file.
    """

    _is_read_only = False

    @staticmethod
    def __new__(cls: Any, data: Tensor, layout: str = "", params: Any = None, requires_grad: bool = False) -> Any:
        """Without `params` it takes the arguments of nn.Parameter, which is how accelerate calls it."""
        if params is None:
            return as_parameter(_as_quantized(data), kind=cls)
        tensor = QuantizedTensor.__new__(cls, data, layout, params)
        tensor._layout_cls, tensor._contents = layout, _Contents(data, params)
        return tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """The base class would set the attributes that are properties here."""

    @property
    def _qdata(self) -> Tensor:
        return self._contents.codes

    @property
    def _params(self) -> Any:
        return self._contents.params

    @property
    def data(self) -> Any:
        return _alias(self, type(self))

    @data.setter
    def data(self, value: Tensor) -> None:
        with torch.inference_mode(self.is_inference()):
            new = _alias(_as_quantized(value), type(self))
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]  # The shape, dtype and device.
        self._layout_cls, self._contents = new._layout_cls, new._contents

    def __setitem__(self, index: Any, value: Any) -> None:
        values = self.dequantize()
        values[index] = value
        self._overwrite(values)

    def _overwrite(self, value: Tensor) -> None:
        """Take over the values of a float or packed tensor. The caller must not use that tensor again."""
        if self._is_read_only:
            refuse_write_to_view()
        if self.is_meta or not is_packed(self) or value.shape != self.shape:
            raise QuantError(
                "This quantized weight cannot be written to: it is offloaded, or in another program's layout, or the "
                "write would change its shape. Merge LoRAs before you turn offloading on."
            )
        new = as_parameter(_as_quantized(value), self.device, self.dtype)
        self._contents.codes, self._contents.params = new._qdata, new._params

    def storage(self) -> NoReturn:
        """safetensors asks for this before it reads from `data_ptr()`."""
        refuse_plain_bytes()

    def share_memory_(self) -> Any:
        for part in self.layout_cls.get_plain_tensors(self):
            part.share_memory_()
        return self

    def numpy(self, *, force: bool = False) -> Any:
        return ReadOnlyView.of(self.dequantize()).numpy(force=force)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def __dlpack__(self, **kwargs: Any) -> NoReturn:
        refuse_plain_bytes()

    def _copy_with(self, *args: Any, **kwargs: Any) -> Any:
        return _alias(super()._copy_with(*args, **kwargs), type(self))

    @classmethod
    def __tensor_unflatten__(cls, *args: Any) -> Any:
        return _alias(QuantizedTensor.__tensor_unflatten__(*args), cls)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.record_stream.default:
            for part in args[0].layout_cls.get_plain_tensors(args[0]):
                part.record_stream(args[1])
            return None
        if func is aten.is_pinned.default:
            return args[0]._qdata.is_pinned()
        if func in (aten.pin_memory.default, aten._pin_memory.default):
            return _pinned(args[0])
        if written := [tensor for tensor in written_by(func, args, kwargs) if isinstance(tensor, PackedTensor)]:
            return _write(func, args, kwargs, written)
        if func is aten.copy_.default and not isinstance(args[0], QuantizedTensor):
            return args[0].copy_(args[1].dequantize())  # A float layer is loading this weight.
        if func.is_view and isinstance(args[0], PackedTensor):
            # In inference mode, `to`, `contiguous` and `reshape` are not decomposed before they get here. Each may
            # return a view or a copy.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            # A view must be an inference tensor exactly if its base is.
            with torch.inference_mode(args[0].is_inference()):
                return _view(func, types, args, kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return SizedTensor, (self._qdata, self._layout_cls, self._params)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.clone()


class SizedTensor(PackedTensor):
    """The weight of the library's layers, and what every `state_dict()` holds. Its size includes the scales."""

    @property
    def nbytes(self) -> int:
        return true_bytes(self)

    def element_size(self) -> Any:
        """transformers and diffusers size a model by `numel() * element_size()`."""
        return BytesPerWeight(self.nbytes / max(1, self.numel()))

    def data_ptr(self) -> Any:
        return OpaqueAddress(self._qdata.data_ptr())


class PinnableTensor(PackedTensor):
    """The weight of a layer inside ComfyUI, which pins `nbytes` bytes from `data_ptr()`: the codes alone."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        # ComfyUI streams a weight into this buffer, and comfy-kitchen's class copies in place without blocking.
        return _alias(result, QuantizedTensor) if func is aten.empty_like.default else result


PinnableTensor.__name__ = "QuantizedTensor"  # ComfyUI pins only classes whose names it knows.


def _alias(weight: QuantizedTensor, kind: Any) -> Any:
    """The same weight as a new tensor of the class `kind`."""
    alias = kind(weight._qdata, weight._layout_cls, weight._params)
    if isinstance(weight, PackedTensor) and isinstance(alias, PackedTensor):
        alias._contents, alias._is_read_only = weight._contents, weight._is_read_only
    return alias


def _as_quantized(value: Tensor) -> QuantizedTensor:
    """A float matrix is held as it is, since rounding it would lose part of what was written."""
    if isinstance(value, QuantizedTensor) and not getattr(value._params, "transposed", False):
        return value
    if value.ndim != 2 or not value.is_floating_point():
        raise QuantError(f"A quantized weight takes a float matrix, not {value.dtype} of shape {tuple(value.shape)}.")
    return wrap(as_packed(value.detach() if is_plain(value) else to_float(value, value.dtype)))


def _pinned(weight: PackedTensor) -> Tensor:
    parts = {name: getattr(weight._params, name).pin_memory() for name in weight._params._tensor_fields()}
    return weight._copy_with(weight._qdata.pin_memory(), replace(weight._params, **parts))


def _view(operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
    weight = args[0]
    if operator in (aten.detach.default, aten.alias.default):
        return weight.data

    def read_only(view: Tensor) -> Tensor:
        if not isinstance(view, QuantizedTensor):
            return ReadOnlyView.of(view)
        transposed = _alias(view, type(weight))
        transposed._is_read_only = True
        return transposed

    return tree_map_only(Tensor, read_only, QuantizedTensor.__torch_dispatch__(operator, types, args, kwargs))


def _merged(weight: PackedTensor, change: Any, alpha: float) -> Tensor | None:
    """Return the weight plus a low-rank change, with its codes unchanged, or None if that is not possible."""
    if not is_packed(weight) or weight.ndim != 2 or weight.is_meta or not isinstance(change, Tensor):
        return None
    if not is_plain(change) or not change.is_floating_point() or change.shape != weight.shape:
        return None
    packed = merge(unwrap(weight), change.to(weight.device), alpha)
    return None if packed is None or len(packed.parts) > len(_SLOTS) else wrap(packed)


def _write(operator: Any, args: Any, kwargs: Any, written: list[PackedTensor]) -> Any:
    """Run an operator that writes to these weights. Unless it adds a LoRA or copies packed codes, they become float."""
    weight = written[0]
    if operator is aten.detach_.default:
        return weight
    if torch.Tag.inplace_view in operator.tags:
        raise QuantError(f"A quantized weight cannot change its shape or storage in place, as {operator} would.")
    if operator is aten.copy_.default and is_packed(args[1]) and args[1].shape == weight.shape:
        weight._overwrite(args[1].to(weight.device, copy=True))
        return weight
    if operator in (aten.add_.Tensor, aten.sub_.Tensor):
        alpha = kwargs.get("alpha", 1)
        if (merged := _merged(weight, args[1], alpha if operator is aten.add_.Tensor else -alpha)) is not None:
            weight._overwrite(merged)
            return weight
    decoded = {id(tensor): tensor.dequantize() for tensor in written}
    args, kwargs = tree_map_only(PackedTensor, lambda tensor: decoded.get(id(tensor), tensor), (args, kwargs))
    result = operator(*args, **kwargs)
    for tensor in written:
        tensor._overwrite(decoded[id(tensor)])
    originals = {id(decoded[id(tensor)]): tensor for tensor in written}
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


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
    return _alias(weight, SizedTensor)


def as_parameter(
    weight: Tensor,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
    kind: type[PackedTensor] = PinnableTensor,
) -> Any:
    """A new frozen Parameter, over the same storage unless the device changes. Packed bytes ignore `dtype`."""
    if not isinstance(weight, QuantizedTensor):
        return torch.nn.Parameter(weight.detach().to(device=device, dtype=dtype), requires_grad=False)
    params = replace(weight._params, orig_dtype=dtype or weight.dtype)
    device = device or weight.device
    parameter = kind(weight._qdata.to(device), weight._layout_cls, params.to_device(device))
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
