"""Tell the tensors that a model can do without from those without which a weight would be wrong."""

from collections.abc import Collection

from torch import nn

from quant_core.checkpoints import foreign

from ..runtime.layers import HostLayer
from .operations import Deferred


def refuse_needed(unused: Collection[str], *roots: nn.Module) -> None:
    modules = [item for root in roots for item in root.named_modules()]
    layers = {name: isinstance(m, HostLayer) for name, m in modules if isinstance(m, Deferred | HostLayer)}
    foreign.refuse_needed(unused, layers)
