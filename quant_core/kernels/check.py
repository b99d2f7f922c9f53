"""Compare a kernel with the plain decoder on a small input."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..layouts import decode
from ..layouts.rotation import rotate
from ..layouts.slabs import TILE, slabs
from ..packed import Packed

_TOKENS = 32
_TOLERANCE = 0.04
_STATIC_SCALES = ("input_scale", "act_quant_scale", "act_per_tensor_scale")


def _probe(weight: Packed, dtype: torch.dtype) -> Tensor:
    """An input that reaches a kernel's rounding as -1, 0 or 1 times a step that every format holds exactly.

    So a kernel that rounds its input to 4 bits can be held to the same tolerance as one that does not round it.
    """
    generator = torch.Generator("cpu").manual_seed(0)
    signs = torch.randint(-1, 2, (_TOKENS, weight.shape[1]), generator=generator, device="cpu")
    x = rotate(signs.to(weight.codes.device, torch.float32), weight.settings.get("group", 0))
    for name, part in weight.parts.items():
        if name in _STATIC_SCALES:
            x = x * (24 * part.float().mean())
        elif name.endswith("pre_scale"):
            x = x / torch.where(part == 0, 1, part.float())
    return x.to(dtype)


def disagreement(
    run: Callable[[Tensor, Packed, Tensor | None], Tensor], weight: Packed, device: torch.device, dtype: torch.dtype
) -> str | None:
    """What is wrong with the kernel's product for the weight's first rows, if anything. Raises as the kernel does."""
    weight = slabs(weight, TILE)[0].to(device).map(Tensor.contiguous)
    x = _probe(weight, dtype)
    product = torch.nn.functional.linear(x, decode(weight, dtype)).float()
    bias = product[0].to(dtype)
    expected = product + bias
    size = expected.abs().amax().item()
    if not 100 * torch.finfo(dtype).tiny < size < torch.finfo(dtype).max / 100:
        return None  # This weight cannot tell.
    error = (((run(x, weight, bias).float() - expected) / size).norm() / (expected / size).norm()).item()
    return None if error < _TOLERANCE else f"disagreed with the plain decoder by {error:.0%}"
