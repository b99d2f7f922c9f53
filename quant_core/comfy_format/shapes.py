"""Shapes that GGUF's writers fold or trim, as far as they can be restored with no model to look at."""

import re
from collections.abc import Mapping

from torch import Tensor

from ..tensor import is_packed
from .families import identify

_LEADING_ONE = {
    ("SD3.5", 2): r"pos_embed",
    ("Wan 2.x", 2): r"(.*\.)?modulation|img_emb\.emb_pos",
    ("Krea 2", 1): r"txtfusion\.projector\.weight",
}
"""Tensors of which ggml drops a first side of 1, by the family's preset and the number of sides that are left."""
_AS_CONVOLUTION = {"SDXL": r".*\.proj_(in|out)\.weight"}
"""Linear layers that stable-diffusion.cpp stores as convolutions of 1 x 1."""
_PATCHES = re.compile(r"((.*[._])?patch_embed(ding|\.proj)|img_in\.proj)\.weight")


def true_shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    """For the tensors that ComfyUI's own loader would not take as they are."""
    model, shapes = identify(tensors), dict[str, tuple[int, ...]]()
    preset = model.family.preset if model.family else ""
    for key, tensor in tensors.items():
        name, shape = key.removeprefix(model.prefix), tuple(tensor.shape)
        if is_packed(tensor):
            continue
        if re.fullmatch(_LEADING_ONE.get((preset, len(shape)), ""), name):
            shapes[key] = (1, *shape)
        elif shape[2:] == (1, 1) and re.fullmatch(_AS_CONVOLUTION.get(preset, ""), name):
            shapes[key] = shape[:2]
        elif len(shape) == 4 and _PATCHES.fullmatch(name):
            # ggml has four sides, so the first two of a 3-D convolution are joined. Its bias tells them apart.
            outputs = tensors.get(key.removesuffix("weight") + "bias", tensor).shape[:1] or (0,)
            if 0 < outputs[0] < shape[0] and shape[0] % outputs[0] == 0:
                shapes[key] = (outputs[0], shape[0] // outputs[0], *shape[1:])
    return shapes
