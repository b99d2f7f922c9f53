"""Building blocks for a tensor subclass whose values exist only once they are dequantized."""

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import QuantError


def written_by(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """Return the tensors that this call of a torch operator writes to, according to its schema."""
    if not operator._schema.is_mutable:
        return []
    parameters = operator._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return tree_leaves([given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write])


def refuse_write_to_view() -> NoReturn:
    raise QuantError(
        "A view of a quantized weight cannot be written to, because it is a decoded copy. Write to the weight itself, "
        "as in weight[rows] = values, or clone the view first."
    )


def refuse_plain_bytes() -> NoReturn:
    raise QuantError(
        "A quantized weight is not a plain tensor, so safetensors cannot write it. In ComfyUI, use Save Quantized "
        "Model. In Python, use quant_core.save_quantized(model, path), or load the model with a QuantCoreConfig before "
        "save_pretrained. To offload it to disk, give from_pretrained a device_map instead of group offload."
    )


class ReadOnlyView(Tensor):
    """A view of a dequantized copy of a weight. It refuses writes, because they would not reach the weight."""

    decoded: Tensor

    @classmethod
    def of(cls, values: Tensor) -> Tensor:
        if type(values) is not Tensor:  # The compiler is tracing, with tensor classes of its own.
            return values
        view = Tensor._make_subclass(cls, values)
        view.decoded = values
        return view

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(isinstance(tensor, cls) for tensor in written_by(func, args, kwargs)):
            refuse_write_to_view()
        args, kwargs = tree_map_only(cls, lambda view: view.decoded, (args, kwargs))
        result = func(*args, **kwargs)
        if not func.is_view:
            return result
        # In inference mode, `to` and `reshape` also arrive here as views, although they may return a copy.
        storage = args[0].untyped_storage()
        return tree_map_only(Tensor, lambda out: cls.of(out) if out.untyped_storage() is storage else out, result)

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self.decoded.numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.decoded.tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decoded.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


@dataclass(frozen=True)
class OpaqueAddress:
    """An address that can be compared, as accelerate does to find tied weights, but not read from."""

    value: int

    def __index__(self) -> NoReturn:
        refuse_plain_bytes()


class BytesPerWeight(float):
    """A fractional element size. Multiplying it by an integer count gives a whole number of bytes."""

    def __mul__(self, count: Any) -> Any:
        product = float(self) * count
        return round(product) if isinstance(count, int) else product

    __rmul__ = __mul__
