"""Refuses a file with unused tensors, such as unknown scales, without which a loaded weight would be wrong."""

from collections.abc import Collection

from torch import nn

from quant_core.checkpoints import foreign

from ..runtime.host_layers import HostLayer
from .operations import DeferredLayer


def refuse_needed(unused: Collection[str], *roots: nn.Module) -> None:
    modules = [item for root in roots for item in root.named_modules()]
    layers = {name: isinstance(m, HostLayer) for name, m in modules if isinstance(m, DeferredLayer | HostLayer)}
    foreign.refuse_needed(unused, layers)
