"""Bring a checkpoint's keys into ComfyUI's names, without rounding any weight again."""

import contextlib
import itertools
from collections.abc import Mapping

import comfy.model_detection
import torch
from torch import Tensor

from quant_core.checkpoints.opening import packed_if_fp8
from quant_core.comfy_format.prefixes import KEY_PREFIXES
from quant_core.errors import QuantError
from quant_core.layouts.stacked import as_packed, stack
from quant_core.tensor import is_packed, unwrap, wrap

from ..detection import detect
from .lazy_weights import placeholder

_ROWS = 1 << 32


def _joined(sources: list[Tensor], labels: list[int], key: str, lazy: bool) -> Tensor:
    """The weight that has, for each label, that row of that source."""
    numbers = list(dict.fromkeys(label // _ROWS for label in labels))
    pieces = [packed_if_fp8(sources[number]) for number in numbers]
    starts = dict(zip(numbers, itertools.accumulate((len(piece) for piece in pieces), initial=0), strict=False))
    rows = [starts[label // _ROWS] + label % _ROWS for label in labels]
    if len(pieces) == 1 and rows == list(range(len(pieces[0]))):
        return sources[numbers[0]]
    if len({piece.shape[1] for piece in pieces}) > 1:
        raise QuantError(f"The layers that make up {key} differ in width. Fetch the file again.")
    if not any(map(is_packed, pieces)):

        def join() -> Tensor:
            return torch.cat(pieces)[rows]

        return placeholder((len(rows), pieces[0].shape[1]), pieces[0].dtype, join) if lazy else join()
    runs = [list(run) for _, run in itertools.groupby(enumerate(rows), lambda item: item[1] - item[0])]
    packed = [unwrap(piece) if is_packed(piece) else as_packed(piece) for piece in pieces]
    return wrap(stack(packed, [(run[0][1], len(run)) for run in runs]))


def _from_diffusers(tensors: Mapping[str, Tensor], lazy: bool) -> dict[str, Tensor] | None:
    """ComfyUI's own converter is run on labels in place of the matrices, which shows where each row goes."""
    matrices = [key for key, value in tensors.items() if value.ndim == 2 and key.endswith(".weight")]
    # It reorders some biases in place.
    stand_ins = {key: value.clone() if value.ndim == 1 else value for key, value in tensors.items()}
    for number, key in enumerate(matrices):
        stand_ins[key] = torch.arange(number * _ROWS, number * _ROWS + len(tensors[key])).unsqueeze(1)
    try:
        converted = comfy.model_detection.convert_diffusers_mmdit(stand_ins, "")
    except (KeyError, RuntimeError):
        return None
    if not converted:
        return None
    sources = [tensors[key] for key in matrices]
    users: dict[int, str] = {}
    for key, value in converted.items():
        if value.dtype == torch.int64 and value.ndim == 2 and key.endswith(".weight"):
            labels = value.flatten().tolist()
            # The converter leaves the rows of a missing layer as whatever the memory held.
            numbers = {label // _ROWS for label in labels}
            rows = sum(len(sources[n]) for n in numbers if 0 <= n < len(sources))
            suspects = {users.setdefault(number, key) for number in numbers} | {key}
            if rows != len(set(labels)) or rows != len(labels) or len(suspects) > 1:
                names = " or ".join(sorted(suspects))
                raise QuantError(f"One of the layers that make up {names} is missing. Fetch the file again.")
            converted[key] = _joined(sources, labels, key, lazy)
    return converted | {key: tensors[key] for key in stand_ins}  # What it did not take is found unexpected later.


def in_comfyui_names(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str], lazy: bool = False
) -> tuple[dict[str, Tensor], list[str]]:
    """The diffusion model's tensors, and the keys of a file's other parts, such as an all-in-one checkpoint's VAE.

    With `lazy`, float weights that have to be joined come as placeholders.
    """
    for prefix in KEY_PREFIXES:
        inside = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        outside = [key for key in tensors if not key.startswith(prefix)]
        if inside and (detect(inside, metadata) is not None or _is_diffusers_unet(inside)):
            return inside, outside
        converted = _from_diffusers(inside, lazy) if inside else None
        if converted is not None and detect(converted, metadata) is not None:
            return converted, outside
    return {}, list(tensors)


def _is_diffusers_unet(tensors: Mapping[str, Tensor]) -> bool:
    """ComfyUI only renames these, which it can do to packed weights too."""
    with contextlib.suppress(Exception):
        return comfy.model_detection.unet_config_from_diffusers_unet(tensors) is not None
    return False
