"""Detects code that uses a packed weight without calling its layer, and so would skip the layer's LoRAs."""

from typing import Any

import torch
from torch import nn

from quant_core.errors import QuantError, some
from quant_core.tensor import OUTSIDE_USES, is_packed

from ..text_encoders import encoders_of
from .host_layers import HostLayer
from .model_facts import root_of


def _start_recording(root: nn.Module, inputs: Any) -> None:
    if not torch.compiler.is_compiling():
        OUTSIDE_USES.set(set())


def _check_adapters_ran(root: nn.Module, inputs: Any, output: Any) -> None:
    """Raise if an adapted weight was used but its adapter did not run.

    A layer that is not used at all is fine, since models skip blocks and have branches for absent inputs.
    """
    if torch.compiler.is_compiling():
        return
    uses = OUTSIDE_USES.get()
    OUTSIDE_USES.set(None)
    if not uses or output is None:
        return
    bypassed = [
        name
        for name, layer in root.named_modules()
        if isinstance(layer, HostLayer)
        and not vars(layer).pop("adapter_ran", False)
        and (layer.hook_adapter or layer.adapter)
        and is_packed(layer.weight)
        and layer.weight._params.mark in uses
    ]
    if bypassed:
        raise QuantError(
            f"ComfyUI or a patch used the weight of {some(bypassed)} without calling its layer, so the LoRA on it "
            "would have no effect. Exclude that layer, add the LoRA before Quantize Model, or update Quant Core."
        )


def watch_adapters(model: nn.Module) -> None:
    for root in [encoder.transformer for encoder in encoders_of(model).values()] or [root_of(model)[0]]:
        if _start_recording not in root._forward_pre_hooks.values():
            root.register_forward_pre_hook(_start_recording)
            root.register_forward_hook(_check_adapters_ran, always_call=True)


def stop_watching(module: nn.Module) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in (_start_recording, _check_adapters_ran)]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)
