"""Widgets that several nodes share. Workflows store their values by position, so only ever append to a list here."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

import torch
from comfy_api.latest import io
from comfy_kitchen.tensor import QuantizedTensor

from quant_core.backends import PackedBackend
from quant_core.errors import QuantError, first_line
from quant_core.planning import Names, Rule
from quant_core.planning.plan import KEEP
from quant_core.registry import QUANT_METHODS, Option, QuantMethodSpec, build_backend, method_options

CATEGORY = "quantization"
Rules = io.Custom("QUANT_RULES")
HIDDEN = [io.Hidden.prompt, io.Hidden.unique_id]
"""For `as_sent`."""
COMPUTE_DEVICES = ["auto", "cpu"]
_NAMES_HELP = (
    "Layer names, between commas or line ends. A name may be the dotted end of a layer's name (mlp.0) or a parent "
    "(double_blocks.0). * is a wildcard, and a line that starts with re: is a regular expression."
)


@functools.cache
def _suits_nodes(name: str, spec: QuantMethodSpec) -> bool:
    """ComfyUI can stream only a QuantizedTensor, so a method from another pack is tried on a small layer."""
    try:
        backend = build_backend(name, {})
        if isinstance(backend, PackedBackend):
            return True
        with torch.random.fork_rng(devices=[]):
            layer = backend.create_quantized_linear(torch.nn.Linear(256, 256), None, None)
        return isinstance(layer.weight, QuantizedTensor)
    except Exception as error:
        logging.warning("Quant Core: the method %s is not offered in the nodes (%s).", name, first_line(error))
        return False


def offered_methods() -> list[str]:
    return [name for name, spec in QUANT_METHODS.items() if _suits_nodes(name, spec)]


def _widget(option: Option) -> Any:
    common = {"default": option.default, "tooltip": option.help or option.name, "optional": True}
    if option.choices:
        return io.Combo.Input(option.name, list(option.choices), **common)
    kind = {bool: io.Boolean, int: io.Int, float: io.Float, str: io.String}.get(type(option.default))
    return None if kind is None else kind.Input(option.name, **common)


def method_input(with_keep: bool = False) -> Any:
    choices = [
        io.DynamicCombo.Option(name, [widget for widget in map(_widget, method_options(name)) if widget is not None])
        for name in offered_methods()
    ]
    tooltip = (
        "How the layers are packed. The default halves their size with little loss; fouroversix_nvfp4 brings them to "
        "28%. Diffusion models made with these, or any comfy_kitchen method, open in ComfyUI without this pack."
    )
    if with_keep:
        choices.append(io.DynamicCombo.Option(KEEP, []))
        tooltip += " keep leaves the layers in float."
    return io.DynamicCombo.Input("method", choices, tooltip=tooltip)


def name_inputs() -> list[Any]:
    return [
        io.String.Input(
            "target_modules", default="", multiline=True, tooltip=f"The layers to take; all if empty. {_NAMES_HELP}"
        ),
        io.String.Input("exclude_modules", default="", multiline=True, tooltip=f"The layers to leave. {_NAMES_HELP}"),
    ]


def rules_input(tooltip: str) -> Any:
    return Rules.Input("rules", optional=True, tooltip=tooltip)


def quantize_inputs() -> list[Any]:
    return [
        *name_inputs(),
        io.Boolean.Input(
            "protect_sensitive",
            default=True,
            tooltip="Keep embedders, final layers and other small or sensitive layers in float.",
        ),
        io.Combo.Input(
            "compute_device",
            COMPUTE_DEVICES,
            default="auto",
            tooltip="Where each layer is packed. auto is the device that the model runs on.",
        ),
        method_input(),
        rules_input("Other methods for some layers, from Mixed Quant Rules. The rest follow this node's settings."),
    ]


def report_output() -> Any:
    return io.String.Output("report", tooltip="Size, bits per weight, and what became of each layer.")


def prefix_input(default: str) -> Any:
    return io.String.Input(
        "filename_prefix",
        default=default,
        tooltip="A name inside the output folder. A number is added, and no file is ever replaced.",
    )


def as_sent(node: Any, method: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """The dynamic combo's value, with whatever ComfyUI dropped from the prompt because it is not in the list."""
    given = {"method": method} if method is None or isinstance(method, str) else dict(method)
    hidden = getattr(node, "hidden", None)
    sent = (getattr(hidden, "prompt", None) or {}).get(getattr(hidden, "unique_id", None), {}).get("inputs", {})
    dropped = {key.removeprefix("method."): value for key, value in sent.items() if key.partition(".")[0] == "method"}
    return dropped | {key: value for key, value in given.items() if value is not None}


def parse_rule(method: Mapping[str, Any], targets: str, excludes: str, with_keep: bool = False) -> Rule:
    options = dict(method)
    name, offered = options.pop("method", None), offered_methods() + [KEEP] * with_keep
    if name not in offered:
        raise QuantError(f"The method {name!r} is unknown to this node. Choose one of: {', '.join(offered)}.")
    rule = Rule(str(name), options, Names.parse(targets), Names.parse(excludes))
    rule.backend()
    return rule


def on_cpu(compute_device: str) -> bool:
    if compute_device not in COMPUTE_DEVICES:
        raise QuantError(f"Unknown compute_device {compute_device!r}. Choose one of: {', '.join(COMPUTE_DEVICES)}.")
    return compute_device == "cpu"
