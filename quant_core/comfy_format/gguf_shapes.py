"""Shapes that GGUF's writers fold or trim, as far as they can be restored with no model to look at."""

import re
from collections.abc import Mapping

from torch import Tensor

from ..families import GENERIC
from ..tensor import is_packed
from .identity import identify

_PATCHES = re.compile(r"((.*[._])?patch_embed(ding|\.proj)|img_in\.proj)\.weight")


def true_shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    """For the tensors that ComfyUI's own loader would not take as they are."""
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
            # ggml has four sides, so the first two of a 3-D convolution are joined. Its bias tells them apart.
            outputs = tensors.get(key.removesuffix("weight") + "bias", tensor).shape[:1] or (0,)
            if 0 < outputs[0] < shape[0] and shape[0] % outputs[0] == 0:
                shapes[key] = (outputs[0], shape[0] // outputs[0], *shape[1:])
    return shapes
