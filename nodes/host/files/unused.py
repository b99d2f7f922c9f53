"""Tell the tensors that a model can do without from those without which a weight would be wrong."""

from collections.abc import Iterable

from torch import nn

from quant_core.checkpoints.foreign import needed_among
from quant_core.errors import QuantError, some

from ..runtime.layers import HostLayer
from .operations import Deferred


def refuse_needed(unused: Iterable[str], *roots: nn.Module) -> None:
    modules = [item for root in roots for item in root.named_modules()]
    layers = {name: isinstance(m, HostLayer) for name, m in modules if isinstance(m, Deferred | HostLayer)}
    if needed := needed_among(unused, layers):
        raise QuantError(
            f"It holds {some(needed)}, for which ComfyUI's model has no place, and without which a weight would be "
            "wrong. Use the loader that the file was made for, or update ComfyUI and Quant Core."
        )
