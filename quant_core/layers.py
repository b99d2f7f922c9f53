"""The library's modules that hold a packed weight: QuantLinear and QuantEmbedding."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar, cast

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from .errors import QuantError
from .kernels import linear
from .kernels.look_up import look_up
from .layouts import LAYOUTS
from .layouts.bank import matrices_of
from .layouts.codes import round_up
from .support.columns import UNBALANCED, imbalance
from .tensor import PackedTensor, SizedTensor, as_parameter, is_packed, is_plain, sized, unwrap, wrap

M = TypeVar("M", bound="PackedModule")


def _is_folded(stored: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether joining neighbouring axes of `shape`, and adding or dropping axes of 1, gives `stored`."""
    sizes, stored_sizes = (set(itertools.accumulate(sides, operator.mul, initial=1)) for sides in (shape, stored))
    return math.prod(stored) == math.prod(shape) and stored_sizes <= sizes


def restored(value: Tensor, shape: Sequence[int]) -> Tensor | None:
    """Return the tensor in the model's shape if its file only folded or dropped axes, and otherwise None.

    A packed tensor is decoded.
    """
    if len(value.shape) == len(shape) or not _is_folded(value.shape, shape):
        return None
    return (value.dequantize() if isinstance(value, QuantizedTensor) else value).reshape(tuple(shape))


def fitted(weight: Tensor, shape: tuple[int, ...], key: str) -> Tensor:
    """Return the weight in the layer's shape, or raise. Some files store only a padded or a folded shape."""
    if tuple(weight.shape) == shape:
        return weight
    if is_packed(weight) and weight.ndim == len(shape) and weight.shape[:-2] == shape[:-2]:
        packed = unwrap(weight)
        padding = LAYOUTS[matrices_of(packed)[0].layout].padding
        if packed.shape[-2:] == tuple(round_up(side, padding) for side in shape[-2:]):
            return wrap(replace(packed, shape=cast(Any, shape)))
    if (whole := restored(weight, shape)) is not None:
        return whole
    raise QuantError(
        f"{key} has the shape {tuple(weight.shape)} in the checkpoint but {shape} in the model. "
        "Check that the checkpoint belongs to this model."
    )


def _held(value: Any) -> Any:
    """Return the parameter in the form that a state dict or a pickle holds."""
    return sized(value) if isinstance(value, QuantizedTensor) and not isinstance(value, SizedTensor) else value


def _can_hold(parameter: Tensor, moved: Tensor) -> bool:
    """Return whether `parameter.data = moved` is allowed. An inference-mode parameter has no version counter."""
    return parameter.is_meta == moved.is_meta and (moved.is_inference() or not parameter.is_inference())


class PackedModule(nn.Module):
    """Moves, saves and loads a `QuantizedTensor` weight without touching its bytes."""

    weight: Any
    weight_class: ClassVar[type[PackedTensor]] = SizedTensor

    def _parameter(self, value: Tensor, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Any:
        return as_parameter(value, device, dtype, self.weight_class)

    def _moved(self, value: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
        """A packed weight takes only the device and the dtype that `fn` would give a float tensor."""
        if not isinstance(value, QuantizedTensor):
            return fn(value)
        target = fn(torch.empty(0, dtype=value.dtype, device=value.device))
        is_there = (target.device, target.dtype) == (value.device, value.dtype)
        return value if is_there else self._parameter(value, target.device, target.dtype)

    def _apply(self: M, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> M:
        """Move the weights in place where possible, since tied weights, optimizers and offload hooks hold them."""
        for name, value in self._parameters.items():
            if value is None or (moved := self._moved(value, fn)) is value:
                continue
            if isinstance(self.weight, SizedTensor) and _can_hold(value, moved):
                value.data = moved
            else:
                self._parameters[name] = self._parameter(moved)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """torch can neither pickle nor deep-copy comfy-kitchen's own class."""
        held = {name: _held(value) for name, value in self._parameters.items()}
        return {**vars(self), "_parameters": held}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(self.weight, self.weight_class):
            self.weight._is_param = True
        elif isinstance(self.weight, QuantizedTensor):
            self._parameters["weight"] = self._parameter(self.weight)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, value in self._parameters.items():
            if isinstance(value, QuantizedTensor):
                destination[prefix + name] = _held(value) if keep_vars else sized(value)
            elif value is not None:
                destination[prefix + name] = value.detach()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        _, missing, unexpected, _ = rest
        known = {prefix + name: name for name, value in self._parameters.items() if value is not None}
        unexpected.extend(key for key in state if key.startswith(prefix) and key not in known)
        for key, name in known.items():
            if key not in state:
                missing.append(key)
                continue
            current, value = getattr(self, name), state[key]
            if name == "weight":
                if not isinstance(value, QuantizedTensor):
                    raise QuantError(
                        f"{key} is not a packed weight, but its layer is quantized. Pass the tensors through "
                        "unflatten_state_dict, and select the same layers as when they were saved."
                    )
                value = fitted(value, tuple(current.shape), key)
            elif value.shape != current.shape:
                raise QuantError(f"{key} has the shape {tuple(value.shape)}, but the model's is {current.shape}.")
            in_place = not metadata.get("assign_to_params_buffers") and not current.is_meta
            dtype = current.dtype if in_place or name == "weight" else None
            self._parameters[name] = self._parameter(value, current.device if in_place else None, dtype)

    def loaded_weight(self) -> Any:
        if not isinstance(self.weight, QuantizedTensor):
            raise QuantError(
                "This quantized layer has no quantized weight. If it is an empty shell, call load_state_dict(..., "
                "assign=True) first. To give it float values, assign them to weight.data."
            )
        return self.weight


class QuantLinear(PackedModule, nn.Linear):
    """A frozen Linear. With a meta tensor as its weight it is a shell that `load_state_dict` fills."""

    backend_name = ""

    def __init__(self, weight: Tensor, bias: Tensor | None, backend_name: str = "") -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.backend_name = backend_name
        self.weight = self._parameter(weight)
        self.register_parameter("bias", None if bias is None else as_parameter(bias))

    def reset_parameters(self) -> None:
        """The weight is frozen."""

    def become_float(self) -> None:
        """Turn this shell into a plain Linear, in place, so that whatever refers to it stays valid."""
        layer: Any = self
        layer.__class__ = nn.Linear

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Load the weight. A shell becomes a float Linear if the saved layer was left in float as unbalanced."""
        value = state.get(f"{prefix}weight")
        is_float = isinstance(value, Tensor) and is_plain(value) and value.is_floating_point() and value.itemsize > 1
        # The imbalance was first measured on a sample of the rows, so allow a margin.
        if (
            is_float
            and not isinstance(self.weight, QuantizedTensor)
            and imbalance(state[f"{prefix}weight"]) > UNBALANCED / 2
        ):
            self.become_float()
            self._load_from_state_dict(state, prefix, *rest)
        else:
            super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.loaded_weight(), self.bias)


class QuantEmbedding(PackedModule, nn.Embedding):
    def __init__(self, weight: Tensor, padding_idx: int | None = None) -> None:
        nn.Embedding.__init__(self, weight.shape[0], weight.shape[1], padding_idx, device="meta")
        self.weight = self._parameter(weight)

    def forward(self, input: Tensor) -> Tensor:
        return look_up(self.loaded_weight(), input, self.weight.dtype)


class ModuleSlots:
    """Records the parents of each module in a model, so that replacing a module needs no search."""

    def __init__(self, model: nn.Module) -> None:
        self._slots: dict[int, list[tuple[nn.Module, str]]] = {}
        for parent in model.modules():
            for name, child in parent._modules.items():
                self._slots.setdefault(id(child), []).append((parent, name))

    def replace(self, old: nn.Module, new: nn.Module) -> None:
        """Put `new` in every slot of `old`, so that a shared layer stays shared. It keeps its hooks."""
        new.train(old.training)
        vars(new).update({name: hooks for name, hooks in vars(old).items() if name.startswith("_forward_")})
        slots = self._slots[id(new)] = self._slots.pop(id(old), [])
        for parent, name in slots:
            parent._modules[name] = new
