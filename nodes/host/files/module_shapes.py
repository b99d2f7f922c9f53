"""Give each tensor of a file the shape and the form that its module takes.

GGUF has four axes at most, so writers fold a fifth into the first, and drop leading axes of 1.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from quant_core.comfy_format.gguf_shapes import true_shapes
from quant_core.errors import QuantError
from quant_core.layers import restored
from quant_core.tensor import is_packed, sized, to_float

T = TypeVar("T")
_ADVICE = "It is a size or a variant that this ComfyUI does not build. Use the loader that the file was made for."


class UnrecognisedModel(QuantError):
    """ComfyUI knows no model with these shapes."""


class _Mismatch(QuantError):
    key, axes = "", 0
    """Of the model's tensor."""


def no_memory(like: Tensor) -> Tensor:
    """Zeros, all in one place."""
    return torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape)


def placeholder(*shape: int) -> Tensor:
    """A tensor for ComfyUI's detection to see. To the model it counts as missing."""
    tensor: Any = torch.empty(shape, device="meta")
    tensor.quant_core_placeholder = True
    return tensor


def is_placeholder(value: object) -> bool:
    return hasattr(value, "quant_core_placeholder")


def for_any_module(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A module that is not one of ours may copy its weight, and for that a packed one has to decode itself."""
    return {key: sized(value) if is_packed(value) else value for key, value in tensors.items()}


def _fit(module: nn.Module, tensors: dict[str, Any], prefix: str, *rest: Any) -> None:
    for name, own in (module._parameters | module._buffers).items():
        key = prefix + name
        if own is None or not isinstance(value := tensors.get(key), Tensor):
            continue
        if is_placeholder(value):
            del tensors[key]
            continue
        if is_packed(value):
            value = to_float(value, own.dtype if own.dtype.itemsize > 1 else value.dtype)
        tensors[key] = value if value.shape == own.shape else restored(value, own.shape)
        if tensors[key] is None:
            error = _Mismatch(
                f"It does not fit ComfyUI's model: {key} has the shape {tuple(value.shape)} in the file but "
                f"{tuple(own.shape)} in the model. {_ADVICE}"
            )
            error.key, error.axes = key, own.ndim
            raise error


@contextmanager
def fitted_to_modules() -> Iterator[None]:
    """For the modules that this thread makes meanwhile. ComfyUI builds a model and loads it in one call."""
    thread, hooked = threading.get_ident(), dict[int, nn.Module]()

    def on_registration(module: nn.Module, name: str, tensor: Tensor | None) -> None:
        if threading.get_ident() == thread and id(module) not in hooked:
            hooked[id(module)] = module
            stack.enter_context(module.register_load_state_dict_pre_hook(_fit))

    with ExitStack() as stack:
        stack.enter_context(every_module.register_module_parameter_registration_hook(on_registration))
        stack.enter_context(every_module.register_module_buffer_registration_hook(on_registration))
        try:
            yield
        except RuntimeError as error:
            if "size mismatch" not in str(error):
                raise
            detail = next(line.strip() for line in str(error).splitlines() if "size mismatch" in line)
            raise QuantError(f"It does not fit ComfyUI's model: {detail} {_ADVICE}") from error


def _unfolded(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The convolutions whose bias shows that their first axis holds two."""
    found = {}
    for key, value in tensors.items():
        bias = tensors.get(key.removesuffix("weight") + "bias") if key.endswith(".weight") and value.ndim == 4 else None
        if bias is not None and 0 < bias.numel() < len(value) and len(value) % bias.numel() == 0:
            found[key] = value.unflatten(0, (bias.numel(), -1))
    return found


def _as_matrices(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """stable-diffusion.cpp stores SDXL's projections as the convolutions that they are in SD 1.5."""
    keys = [key for key in tensors if key.endswith((".proj_in.weight", ".proj_out.weight"))]
    return {key: tensors[key].flatten(1) for key in keys if tensors[key].shape[2:] == (1, 1)}


def with_shapes_restored(tensors: Mapping[str, Tensor], build: Callable[[dict[str, Tensor]], T]) -> T:
    """ComfyUI configures a model from some shapes, so those must be right before there is a model to ask."""
    guesses, corrected = _unfolded(tensors), dict[str, _Mismatch]()
    while True:
        try:
            return build({**tensors, **guesses})
        except UnrecognisedModel:
            known = {key: tensors[key].reshape(shape) for key, shape in true_shapes(tensors).items()}
            if (matrices := known | _as_matrices(tensors)).keys() <= guesses.keys() | corrected.keys():
                raise
            guesses |= matrices
        except _Mismatch as error:
            key = next((key for key in tensors if f".{key}".endswith(f".{error.key}")), None)
            if key in corrected:
                raise corrected[key] from None
            if key is None or not (key in guesses or tensors[key].ndim < error.axes):
                raise
            corrected[key] = error
            if guesses.pop(key, None) is None:  # Otherwise it was a transposed convolution.
                value = to_float(tensors[key], torch.float32) if is_packed(tensors[key]) else tensors[key]
                guesses[key] = value[(None,) * (error.axes - value.ndim)]
