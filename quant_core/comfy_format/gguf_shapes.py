"""Restore the tensor shapes that GGUF writers change, as far as that is possible without building the model."""

import re
from collections.abc import Mapping

from torch import Tensor

from ..families import GENERIC
from ..tensor import is_packed
from .identity import identify

_PATCHES = re.compile(r"((.*[._])?patch_embed(ding|\.proj)|img_in\.proj)\.weight")


def true_shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    """Return the original shape of each tensor that ComfyUI's own loader would not accept as it is stored."""
    model, shapes = identify(tensors), dict[str, tuple[int, ...]]()
    family = model.family or GENERIC
    for key, tensor in tensors.items():
        name, shape = key.removeprefix(model.prefix), tuple(tensor.shape)
        if is_packed(tensor):
            continue
        if re.fullmatch(family.gguf_trimmed.get(len(shape), ""), name):
            shapes[key] = (1, *shape)
        elif shape[2:] == (1, 1) and re.fullmatch(family.gguf_convolutions, name):
            shapes[key] = shape[:2]
        elif len(shape) == 4 and _PATCHES.fullmatch(name):
            # ggml has at most four dimensions, so a 3-D convolution's first two are merged. Its bias gives the first.
            outputs = tensors.get(key.removesuffix("weight") + "bias", tensor).shape[:1] or (0,)
            if 0 < outputs[0] < shape[0] and shape[0] % outputs[0] == 0:
                shapes[key] = (outputs[0], shape[0] // outputs[0], *shape[1:])
    return shapes
