"""Reshapes and decodes a file's tensors to suit the modules that load them.

GGUF has at most four axes, so its writers fold a fifth axis into the first, and drop leading axes of size 1.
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
_ADVICE = (
    "It is a size or a variant of the model that this ComfyUI does not support. Use the loader that the file was made "
    "for."
)


class UnrecognisedModel(QuantError):
    """ComfyUI knows no model with these shapes."""


class _ShapeMismatch(QuantError):
    """A tensor of the file cannot be given the shape that the model needs."""

    key, axes = "", 0
    """The key of the model's tensor, and its number of axes."""


def no_memory(like: Tensor) -> Tensor:
    """Return zeros of the same shape and dtype that share a single element, and so take no memory."""
    return torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape)


def placeholder(*shape: int) -> Tensor:
    """Return a meta tensor that only ComfyUI's model detection sees. The model treats it as missing."""
    tensor: Any = torch.empty(shape, device="meta")
    tensor.quant_core_placeholder = True
    return tensor


def is_placeholder(value: object) -> bool:
    return hasattr(value, "quant_core_placeholder")


def for_any_module(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Make packed weights safe for a module that is not ours, which may copy its weight and so needs it decoded."""
    return {key: sized(value) if is_packed(value) else value for key, value in tensors.items()}


def _fit(module: nn.Module, tensors: dict[str, Any], prefix: str, *rest: Any) -> None:
    """A `load_state_dict` pre-hook that decodes and reshapes the tensors for one module."""
    for name, expected in (module._parameters | module._buffers).items():
        key = prefix + name
        if expected is None or not isinstance(value := tensors.get(key), Tensor):
            continue
        if is_placeholder(value):
            del tensors[key]
            continue
        if is_packed(value):
            value = to_float(value, expected.dtype if expected.dtype.itemsize > 1 else value.dtype)
        tensors[key] = value if value.shape == expected.shape else restored(value, expected.shape)
        if tensors[key] is None:
            error = _ShapeMismatch(
                f"It does not fit ComfyUI's model: {key} has the shape {tuple(value.shape)} in the file but "
                f"{tuple(expected.shape)} in the model. {_ADVICE}"
            )
            error.key, error.axes = key, expected.ndim
            raise error


@contextmanager
def fitted_to_modules() -> Iterator[None]:
    """Put `_fit` on every module that this thread creates inside the block.

    ComfyUI builds a model and loads its weights in one call, so the hooks cannot be added in between.
    """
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
    """Unfold the convolution weights whose first axis is really two, which the length of their bias reveals."""
    unfolded = {}
    for key, value in tensors.items():
        bias = tensors.get(key.removesuffix("weight") + "bias") if key.endswith(".weight") and value.ndim == 4 else None
        if bias is not None and 0 < bias.numel() < len(value) and len(value) % bias.numel() == 0:
            unfolded[key] = value.unflatten(0, (bias.numel(), -1))
    return unfolded


def _as_matrices(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """stable-diffusion.cpp stores SDXL's projections as the convolutions that they are in SD 1.5."""
    keys = [key for key in tensors if key.endswith((".proj_in.weight", ".proj_out.weight"))]
    return {key: tensors[key].flatten(1) for key in keys if tensors[key].shape[2:] == (1, 1)}


def with_shapes_restored(tensors: Mapping[str, Tensor], build: Callable[[dict[str, Tensor]], T]) -> T:
    """Call `build` with corrected shapes, and try again with other corrections for as long as it fails.

    ComfyUI configures a model from some of the shapes, so those must be guessed before there is a model to check.
    """
    guesses, corrected = _unfolded(tensors), dict[str, _ShapeMismatch]()
    while True:
        try:
            return build({**tensors, **guesses})
        except UnrecognisedModel:
            known = {key: tensors[key].reshape(shape) for key, shape in true_shapes(tensors).items()}
            if (matrices := known | _as_matrices(tensors)).keys() <= guesses.keys() | corrected.keys():
                raise
            guesses |= matrices
        except _ShapeMismatch as error:
            key = next((key for key in tensors if f".{key}".endswith(f".{error.key}")), None)
            if key in corrected:
                raise corrected[key] from None
            if key is None or not (key in guesses or tensors[key].ndim < error.axes):
                raise
            corrected[key] = error
            # A wrong guess, as for a transposed convolution, is withdrawn. Any other tensor lost leading axes of 1.
            if guesses.pop(key, None) is None:
                value = to_float(tensors[key], torch.float32) if is_packed(tensors[key]) else tensors[key]
                guesses[key] = value[(None,) * (error.axes - value.ndim)]
