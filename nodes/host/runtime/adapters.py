"""Applies ComfyUI's weight patches, such as LoRAs, to a packed layer without ever quantizing them."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import comfy.lora
import torch
from comfy.weight_adapter import LoKrAdapter, LoRAAdapter
from torch import Tensor

from quant_core.errors import logger
from quant_core.tensor import to_float

Patch = tuple[float, Any, float, tuple[int, int, int] | None, Any]
"""ComfyUI's patch: strength, value, factor on the weight so far, slice as (dimension, start, length), function."""
Kronecker = tuple[Tensor, Tensor]
_KITCHEN_ADAPTERS: Any = (
    importlib.import_module("comfy_kitchen.adapters") if importlib.util.find_spec("comfy_kitchen.adapters") else None
)
"""Newer releases of comfy-kitchen multiply by a LoKr without building it."""


def merged(key: str, weight: Tensor, patches: Sequence[Patch], device: torch.device | None = None) -> Tensor:
    """The float32 weight with the patches merged in by ComfyUI's own code."""
    values = to_float(weight, torch.float32, device)
    return comfy.lora.calculate_weight(patches, values, key, original_weights={key: [(weight, None)]})


def merged_shape(key: str, weight: Tensor, patches: Sequence[Patch]) -> tuple[int, ...]:
    return tuple(comfy.lora.calculate_shape(patches, weight, key))


def merged_dtype(tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
    """fp8 would round a LoRA away, so a patched fp8 tensor is widened."""
    return dtype if tensor.dtype.itemsize == 1 else tensor.dtype


@dataclass(frozen=True)
class Adapter:
    """All the patches of one layer."""

    key: str
    dense: list[Patch]
    """Patches that need the decoded weight. They come first."""
    up: Tensor | None
    down: Tensor | None
    """The remaining LoRAs, joined into one pair of factors whose output is added to the packed layer's."""
    kroneckers: tuple[Kronecker, ...] = ()
    """The remaining LoKrs, whose outputs are added too."""

    @property
    def tensors(self) -> list[Tensor]:
        pairs = (*self.kroneckers, (self.up, self.down))
        return [tensor for pair in pairs for tensor in pair if tensor is not None]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def to(self, device: torch.device) -> "Adapter":
        up, down = (None if tensor is None else tensor.to(device) for tensor in (self.up, self.down))
        return Adapter(self.key, self.dense, up, down, tuple((a.to(device), b.to(device)) for a, b in self.kroneckers))

    @torch.compiler.disable
    def patched(self, weight: Tensor) -> Tensor:
        return merged(self.key, weight, self.dense)

    def add_branch(self, output: Tensor, x: Tensor) -> Tensor:
        for outer, inner in self.kroneckers:
            output = _KITCHEN_ADAPTERS.lokr_bypass(
                x, outer.to(x.device, x.dtype), inner.to(x.device, x.dtype), base=output
            )
        if self.up is None or self.down is None:
            return output
        hidden = x.reshape(-1, x.shape[-1]) @ self.down.to(x.device, x.dtype).t()
        flat, up = output.reshape(-1, output.shape[-1]), self.up.to(x.device, x.dtype).t()
        return (flat.addmm(hidden, up) if x.requires_grad else flat.addmm_(hidden, up)).view(output.shape)


@dataclass(frozen=True)
class Merger:
    """A weight function that patches an output head. Text generation reads that weight and skips `forward`."""

    key: str
    patches: Sequence[Patch]

    def __call__(self, weight: Tensor) -> Tensor:
        return merged(self.key, weight, self.patches).to(weight.dtype)


def _patched_shape(patch: Patch, shape: tuple[int, ...]) -> tuple[int, ...]:
    offset = patch[3]
    return shape if offset is None else tuple(offset[2] if d == offset[0] else side for d, side in enumerate(shape))


def _plain_lora(patch: Patch) -> tuple[Tensor, Tensor] | None:
    """Return the up and down matrices if the patch is a plain LoRA, which only adds their product."""
    _, value, on_weight, _, function = patch
    if type(value) is not LoRAAdapter or on_weight != 1 or function is not None:
        return None
    up, down, _, middle, dora_scale, _ = value.weights
    return (up.flatten(1), down.flatten(1)) if middle is None and dora_scale is None else None


def pair_values(patches: Sequence[Patch], shape: Sequence[int]) -> int:
    """Return an upper bound on the number of values in the LoRA and LoKr factors of these patches."""
    factors = [pair for patch in patches if _KITCHEN_ADAPTERS and (pair := _kronecker(patch, tuple(shape)))]
    low_rank = sum(shape) * sum(len(pair[1]) for pair in map(_plain_lora, patches) if pair)
    return low_rank + sum(outer.numel() + inner.numel() for outer, inner in factors)


def _has_effect(key: str, patch: Patch, shape: tuple[int, ...]) -> bool:
    strength, value, on_weight = patch[:3]
    if strength == 0 and on_weight == 1 and not (isinstance(value, tuple) and isinstance(value[0], str)):
        return False
    if pair := _plain_lora(patch):
        (rows, rank), (other_rank, columns), wanted = pair[0].shape, pair[1].shape, _patched_shape(patch, shape)
        if rank != other_rank or rows * columns != wanted[0] * wanted[1]:
            # As on a float model: the layer is left unpatched, and the log says so.
            logger.error("ERROR lora %s shape %s is invalid for a LoRA of %s", key, list(wanted), [rows, columns])
            return False
    return True


def _headroom(norms: Tensor) -> Tensor:
    """Return a scale to move from the first factor to the second, so the first matmul cannot overflow float16.

    The scale is a power of two, so it adds no rounding error.
    """
    return norms.clamp(min=1e-20).mul(8).log2().ceil().exp2()


def _factors(patch: Patch, shape: tuple[int, ...]) -> tuple[Tensor, Tensor] | None:
    """The LoRA as a scaled pair that covers the whole weight, or None if it is not such a LoRA."""
    pair = _plain_lora(patch)
    if pair is None or (len(pair[0]), pair[1].shape[1]) != _patched_shape(patch, shape):
        return None
    alpha, offset = patch[1].weights[2], patch[3]
    up, down = pair[0].float() * (patch[0] * (1 if alpha is None else alpha / len(pair[1]))), pair[1]
    size = _headroom(down.float().norm(dim=1))
    up, down = up * size, down.float() / size.unsqueeze(1)
    if offset is not None:
        margins = (offset[1], shape[offset[0]] - offset[1] - offset[2])
        if offset[0] == 0:
            up = torch.nn.functional.pad(up, (0, 0, *margins))
        else:
            down = torch.nn.functional.pad(down, margins)
    return up, down


def _kronecker(patch: Patch, shape: tuple[int, ...]) -> Kronecker | None:
    """The two factors, if the patch only adds their Kronecker product to the whole weight."""
    strength, value, on_weight, offset, function = patch
    if type(value) is not LoKrAdapter or (on_weight, offset, function) != (1, None, None):
        return None
    outer, inner, alpha, outer_up, outer_down, inner_up, inner_down, tucker, dora_scale = value.weights[:9]
    if tucker is not None or dora_scale is not None:
        return None
    rank = None
    if outer is None:
        outer, rank = outer_up.float() @ outer_down.float(), len(outer_down)
    if inner is None:
        inner, rank = inner_up.float() @ inner_down.float(), len(inner_down)
    if (outer.ndim, inner.ndim) != (2, 2) or (len(outer) * len(inner), outer.shape[1] * inner.shape[1]) != shape:
        return None
    size = _headroom(inner.float().norm(dim=1).max())
    scale = strength * (1 if alpha is None or rank is None else alpha / rank)
    return outer.float() * (scale * size), inner.float() / size


def lora_patch(up: Tensor, down: Tensor) -> Patch:
    return (1.0, LoRAAdapter(set(), (up, down, None, None, None, None)), 1.0, None, None)


def trailing_adapters(weight: Tensor, patches: Sequence[Patch], is_table: bool) -> list[Patch]:
    """Return the patches at the end of the list that can run as a separate branch beside a quantized layer."""
    shape, count = tuple(weight.shape), 0
    for patch in reversed(patches):
        pair = _plain_lora(patch)
        is_pair = pair is not None and (len(pair[0]), pair[1].shape[1]) == _patched_shape(patch, shape)
        if not is_pair and not (_KITCHEN_ADAPTERS and not is_table and _kronecker(patch, shape)):
            break
        count += 1
    return list(patches[len(patches) - count :])


def build_adapter(
    key: str, weight: Tensor, patches: Sequence[Patch], dtype: torch.dtype, is_table: bool = False
) -> Adapter | None:
    shape = tuple(weight.shape)
    if patches and (len(shape) != 2 or merged_shape(key, weight, patches) != shape):
        return Adapter(key, list(patches), None, None)
    dense = [patch for patch in patches if _has_effect(key, patch, shape)]
    pairs, kroneckers = [], []
    # Only patches at the end can run as a branch, because a DoRA or a merge depends on all patches before it.
    while dense:
        if pair := _factors(dense[-1], shape):
            pairs.append(pair)
        elif _KITCHEN_ADAPTERS and not is_table and (pair := _kronecker(dense[-1], shape)):
            kroneckers.append((pair[0].to("cpu", dtype), pair[1].to("cpu", dtype)))
        else:
            break
        dense.pop()
    if not pairs:
        return Adapter(key, dense, None, None, tuple(kroneckers)) if dense or kroneckers else None
    up = torch.cat([up.to("cpu", dtype) for up, _ in pairs], dim=1)
    return Adapter(key, dense, up, torch.cat([down.to("cpu", dtype) for _, down in pairs]), tuple(kroneckers))
