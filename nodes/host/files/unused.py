"""Tell the tensors that a model can do without from those without which a weight would be wrong."""

import re
from collections.abc import Iterable

from torch import nn

from quant_core.dialects.base import parents
from quant_core.errors import QuantError, some

from ..runtime.layers import HostLayer
from .operations import Deferred

_SCALE = re.compile(r"scales?|zeros?|zero_points?|a(bs)?max")
_HARMLESS = ("bias", "comfy_attention.config")


def refuse_needed(unused: Iterable[str], *roots: nn.Module) -> None:
    """Those are scales, and whatever else lies inside a quantized layer. Some models call a norm's weight `scale`."""
    layers = {name: m for root in roots for name, m in root.named_modules() if isinstance(m, Deferred | HostLayer)}
    needed = []
    for key in unused:
        path, _, last = key.rpartition(".")
        if owner := next((name for name in parents(key) if name in layers), None):
            part = key.removeprefix(f"{owner}.")
            is_needed = part not in _HARMLESS and (isinstance(layers[owner], HostLayer) or _SCALE.search(part))
        else:
            is_needed = _SCALE.fullmatch(last) and "norm" not in path.rpartition(".")[2]
        needed += [key] if is_needed else []
    if needed:
        raise QuantError(
            f"It holds {some(needed)}, for which ComfyUI's model has no place, and without which a weight would be "
            "wrong. Use the loader that the file was made for, or update ComfyUI and Quant Core."
        )
