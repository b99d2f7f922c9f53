"""Widgets that several nodes share. Workflows store their values by position, so only ever append to a list here."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

import comfy.samplers
import torch
from comfy_api.latest import io
from comfy_kitchen.tensor import QuantizedTensor

from quant_core.backends import PackedBackend
from quant_core.calibration.recorder import MEMORY
from quant_core.errors import QuantError, first_line
from quant_core.planning import Names, Rule
from quant_core.planning.plan import KEEP
from quant_core.registry import QUANT_METHODS, Option, QuantMethodSpec, build_backend, method_options

from ..host.jobs.auto.runners import EFFORTS

CATEGORY = "quantization"
Rules = io.Custom("QUANT_RULES")
Calibration = io.Custom("QUANT_CALIBRATION")
Cache = io.Custom("QUANT_CACHE")
HIDDEN = [io.Hidden.prompt, io.Hidden.unique_id]
"""For `as_sent`."""
COMPUTE_DEVICES = ["auto", "cpu"]
_NAMES_HELP = (
    "Layer names, between commas, spaces or line ends. A name may be the dotted end of a layer's name (mlp.0), a "
    "parent (double_blocks.0) or several (double_blocks.0-3). * is a wildcard, and a line that starts with re: is a "
    "regular expression."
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
        "How the layers are quantized. The default halves their size with little loss. comfy_kitchen_int4_w4a8 brings "
        "them to 28%, and is best calibrated. The report says whether the saved file opens without this pack."
    )
    if with_keep:
        choices.append(io.DynamicCombo.Option(KEEP, []))
        tooltip += " keep leaves the layers in float."
    return io.DynamicCombo.Input("method", choices, tooltip=tooltip)


def name_inputs(excluded: str = "The layers to leave as they are, whatever a rule or a plan says.") -> list[Any]:
    return [
        io.String.Input(
            "target_modules", default="", multiline=True, tooltip=f"The layers to take; all if empty. {_NAMES_HELP}"
        ),
        io.String.Input("exclude_modules", default="", multiline=True, tooltip=f"{excluded} {_NAMES_HELP}"),
    ]


def rules_input(tooltip: str) -> Any:
    return Rules.Input("rules", optional=True, tooltip=tooltip)


def cache_input() -> Any:
    return Cache.Input(
        "cache", optional=True, tooltip="From Quantized Model Cache. The result then outlasts a restart."
    )


def quantize_inputs(*own: Any) -> list[Any]:
    """`own` are a node's further sockets, which stand before `calibration`."""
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
            tooltip="Where each layer is quantized. auto is the device that the model runs on.",
        ),
        method_input(),
        rules_input("Other methods for some layers, from Mixed Quant Rules. The rest follow this node's settings."),
        *own,
        Calibration.Input(
            "calibration",
            optional=True,
            tooltip="From a Calibrate node. 3 to 6 bits and int8 then round so as to keep each layer's output.",
        ),
    ]


def sampler_inputs() -> list[Any]:
    """KSampler's, under its names."""
    samplers = comfy.samplers.KSampler
    return [
        io.Conditioning.Input("positive", tooltip="The prompt, as for KSampler."),
        io.Conditioning.Input("negative", tooltip="The negative prompt, as for KSampler."),
        io.Latent.Input("latent_image", tooltip="Sets the size and the batch, as for KSampler."),
        io.Int.Input("seed", default=0, min=0, max=2**64 - 1, control_after_generate=False, tooltip="For the noise."),
        io.Int.Input("steps", default=20, min=1, max=10000, tooltip="As many as you sample this model with."),
        io.Float.Input("cfg", default=1.0, min=0.0, max=100.0, step=0.1, round=0.01, tooltip="As in your KSampler."),
        io.Combo.Input("sampler_name", list(samplers.SAMPLERS), default="euler", tooltip="As in your KSampler."),
        io.Combo.Input("scheduler", list(samplers.SCHEDULERS), default="simple", tooltip="As in your KSampler."),
        io.Float.Input("denoise", default=1.0, min=0.0, max=1.0, step=0.01, tooltip="1 covers all noise levels."),
    ]


def sigmas_input() -> Any:
    return io.Sigmas.Input(
        "sigmas", optional=True, tooltip="A schedule, or part of one. It replaces steps, scheduler and denoise."
    )


def calibrate_inputs() -> list[Any]:
    return [
        Calibration.Input("calibration", optional=True, tooltip="One to add to. It is not changed."),
        io.Float.Input(
            "statistics_gb",
            default=MEMORY / 2**30,
            min=0.001,
            max=1024.0,
            step=0.001,
            round=0.000001,
            optional=True,
            tooltip="The most RAM that the result may take, in GiB. Less keeps fewer correlations, and gains less. "
            "In a chain, the first node's counts.",
        ),
    ]


def measure_input() -> Any:
    return io.Boolean.Input(
        "measure_effect",
        default=True,
        optional=True,
        tooltip="Also measure how much each layer matters, which only Fit to Memory needs. Off saves time and RAM.",
    )


def calibration_output() -> Any:
    return Calibration.Output("calibration", tooltip="For the quantize nodes, Fit to Memory or Save Calibration.")


def gib_to_bytes(name: str, value: float) -> int:
    if not 0 <= value < float("inf"):
        raise QuantError(f"{name} must be a number of GiB, 0 or more, not {value!r}.")
    return int(value * 2**30)


def size_or_zero(size_gb: float) -> int:
    """A size of less than a byte is still one that was given."""
    return max(gib_to_bytes("size_gb", size_gb), int(size_gb > 0))


def size_input(default: float, tooltip: str) -> Any:
    # The interface rounds what is typed to the decimals of the step, and a suggested size has three.
    return io.Float.Input("size_gb", default=default, min=0.0, max=4096.0, step=0.001, round=0.000001, tooltip=tooltip)


def auto_size_input() -> Any:
    return size_input(0.0, "The most that the weights may take, in GiB. 0 takes the best quality that is fast here.")


def auto_cache_input() -> Any:
    tooltip = "From Quantized Model Cache, so that its limit is set first. The result is cached without it too."
    return Cache.Input("cache", optional=True, tooltip=tooltip)


def effort_input() -> Any:
    tooltip = "How many prompts it samples to calibrate: up to 3, 12 or 32."
    return io.Combo.Input("effort", list(EFFORTS), default="normal", optional=True, advanced=True, tooltip=tooltip)


def auto_stock_input() -> Any:
    return io.Boolean.Input(
        "stock_formats_only",
        default=False,
        optional=True,
        advanced=True,
        tooltip="Only formats that this ComfyUI opens by itself, for a file that you will pass on. They may lose more.",
    )


def recalibrate_input() -> Any:
    return io.Boolean.Input(
        "recalibrate",
        default=False,
        optional=True,
        advanced=True,
        tooltip="Make a new calibration in place of the stored one. Turn it off again after one run.",
    )


def lines_of(prompts: str) -> list[str]:
    return [line.strip() for line in prompts.splitlines() if line.strip()]


def report_output() -> Any:
    return io.String.Output("report", tooltip="Size, bits per weight, and what became of each layer.")


def prefix_input(default: str) -> Any:
    return io.String.Input(
        "filename_prefix",
        default=default,
        tooltip="A name inside the output folder, which may hold %date:yyyy-MM-dd%. A number is added, and no file is "
        "ever replaced.",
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
