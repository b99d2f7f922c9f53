"""Checks for the two ways in which ComfyUI's Linear classes differ from torch's: lazy biases and custom forwards."""

from torch import nn

from ..layers import PackedModule


def has_bias(layer: nn.Module) -> bool:
    """ComfyUI's lazily built Linear has a bias of None until it is loaded."""
    return getattr(layer, "bias", None) is not None or bool(getattr(layer, "comfy_need_lazy_init_bias", False))


def has_stock_forward(layer: nn.Module) -> bool:
    """Return whether a packed layer would do all that this Linear does. Some models subclass Linear for routers."""
    plain = isinstance(layer, PackedModule) or type(layer).forward.__module__ in ("comfy.ops", nn.Linear.__module__)
    return plain and "forward" not in vars(layer)
