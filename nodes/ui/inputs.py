"""The inputs and outputs that several nodes share, and the parsing of their values.

Workflows store widget values by position, so only ever append to a list of inputs.
"""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import comfy.samplers
import torch
from comfy_api.latest import io
from comfy_kitchen.tensor import QuantizedTensor

from quant_core.backends import PackedBackend
from quant_core.calibration.recorder import MEMORY
from quant_core.errors import QuantError, first_line
from quant_core.planning import Names, Rule
from quant_core.planning.guidance import RECOMMENDED, RECOMMENDED_IF_FAST
from quant_core.planning.plan import KEEP
from quant_core.registry import QUANT_METHODS, Option, QuantMethodSpec, build_backend, method_options

from ..host.jobs.auto.runners import EFFORTS
from ..host.workflow import node_title

CATEGORY = "quantization"
Rules = io.Custom("QUANT_RULES")
Calibration = io.Custom("QUANT_CALIBRATION")
Cache = io.Custom("QUANT_CACHE")
HIDDEN = [io.Hidden.prompt, io.Hidden.unique_id]
"""The hidden inputs that `as_sent` reads."""
COMPUTE_DEVICES = ["auto", "cpu"]
QUANTIZED_OUTPUT_HELP = "The quantized model. LoRAs that you add after this node keep their full effect."
MODEL_FILE_HELP = "A file or a folder of shards in models/diffusion_models, or an all-in-one checkpoint."
_NAMES_HELP = (
    "Separate names with commas, spaces or new lines. Give the end of a layer's name (mlp.0), a block "
    "(double_blocks.0) or a range of blocks (double_blocks.0-3). * is a wildcard, and a line that starts with re: is a "
    "regular expression."
)


@functools.cache
def _suits_nodes(name: str, spec: QuantMethodSpec) -> bool:
    """Whether the method makes a QuantizedTensor, the only quantized weight that ComfyUI can offload.

    A method from another pack is tried on a small layer to find out.
    """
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
    """The methods in the nodes' list, starting with the recommended ones."""
    names = dict.fromkeys([*RECOMMENDED, RECOMMENDED_IF_FAST, *QUANT_METHODS])
    return [name for name in names if _suits_nodes(name, QUANT_METHODS[name])]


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
        "How the layers are quantized. The methods with a star suit most users: int8 loses very little, W6A8 is "
        "smaller, and W4A8 is smaller still but should be calibrated. Sizes are relative to 16-bit weights."
    )
    if with_keep:
        choices.append(io.DynamicCombo.Option(KEEP, []))
        tooltip += " keep leaves the layers in float."
    return io.DynamicCombo.Input("method", choices, tooltip=tooltip)


def name_inputs(excluded: str = "Layers that are never quantized, whatever the rules say.") -> list[Any]:
    return [
        io.String.Input(
            "target_modules",
            default="",
            multiline=True,
            tooltip=f"The layers to quantize. Empty means all. {_NAMES_HELP}",
        ),
        io.String.Input("exclude_modules", default="", multiline=True, tooltip=f"{excluded} {_NAMES_HELP}"),
    ]


def rules_input(tooltip: str) -> Any:
    return Rules.Input("rules", optional=True, tooltip=tooltip)


def fixed_rules_input() -> Any:
    return rules_input(
        "From Mixed Quant Rules. The node follows these rules, and chooses formats for the other layers."
    )


def with_node_titles(rules: Sequence[Rule] | None) -> tuple[Rule, ...]:
    """The rules, with the title of the node that made each in place of its id.

    The node that uses the rules looks the titles up, because ComfyUI does not run a node again when it is renamed.
    """
    return tuple(replace(rule, node=node_title(rule.node) or rule.node) for rule in rules or ())


def given_calibration_input() -> Any:
    tooltip = "An existing calibration of this model. The node then makes none of its own."
    return Calibration.Input("calibration", optional=True, tooltip=tooltip)


def calibration_negative_input() -> Any:
    tooltip = "The negative prompt to calibrate with. If it is not connected, an empty one is used."
    return io.Conditioning.Input("negative", optional=True, tooltip=tooltip)


def cache_input() -> Any:
    return Cache.Input(
        "cache", optional=True, tooltip="From Quantized Model Cache. The result is then cached across restarts."
    )


def quantize_inputs(*own: Any) -> list[Any]:
    """The inputs of a node that quantizes with a chosen method. `own` are sockets to put before `calibration`."""
    return [
        *name_inputs(),
        io.Boolean.Input(
            "protect_sensitive",
            default=True,
            tooltip="Leaves the embedders, the final layer and other sensitive layers in float. Keep it on.",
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
            tooltip="From a Calibrate node. With most methods it gives better quality at the same size (GPTQ).",
        ),
    ]


def sampler_inputs() -> list[Any]:
    """KSampler's inputs, under the same names."""
    samplers = comfy.samplers.KSampler
    return [
        io.Conditioning.Input("positive", tooltip="The prompt, as for KSampler."),
        io.Conditioning.Input("negative", tooltip="The negative prompt, as for KSampler."),
        io.Latent.Input("latent_image", tooltip="Sets the size and the batch, as for KSampler."),
        io.Int.Input(
            "seed", default=0, min=0, max=2**64 - 1, control_after_generate=False, tooltip="The seed of the noise."
        ),
        io.Int.Input("steps", default=20, min=1, max=10000, tooltip="As in your KSampler."),
        io.Float.Input("cfg", default=1.0, min=0.0, max=100.0, step=0.1, round=0.01, tooltip="As in your KSampler."),
        io.Combo.Input("sampler_name", list(samplers.SAMPLERS), default="euler", tooltip="As in your KSampler."),
        io.Combo.Input("scheduler", list(samplers.SCHEDULERS), default="simple", tooltip="As in your KSampler."),
        io.Float.Input("denoise", default=1.0, min=0.0, max=1.0, step=0.01, tooltip="1 covers all noise levels."),
    ]


def sigmas_input() -> Any:
    return io.Sigmas.Input(
        "sigmas", optional=True, tooltip="A noise schedule, or part of one. It replaces steps, scheduler and denoise."
    )


def calibrate_inputs() -> list[Any]:
    return [
        Calibration.Input("calibration", optional=True, tooltip="An earlier calibration to add this one to."),
        io.Float.Input(
            "statistics_gb",
            default=MEMORY / 2**30,
            min=0.001,
            max=1024.0,
            step=0.001,
            round=0.000001,
            optional=True,
            tooltip="The most RAM that the calibration may take, in GiB. With less, it improves quality less. In a "
            "chain of Calibrate nodes, the first node's value applies.",
        ),
    ]


def measure_input() -> Any:
    return io.Boolean.Input(
        "measure_effect",
        default=True,
        optional=True,
        tooltip="Also measures how much each layer affects the output. Fit to Memory and Auto Quantize use that to "
        "share out the bits. Turn it off to save time and RAM if you use only one method.",
    )


def calibration_output() -> Any:
    return Calibration.Output("calibration", tooltip="For the quantize nodes, Fit to Memory or Save Calibration.")


def gib_to_bytes(name: str, value: float) -> int:
    if not 0 <= value < float("inf"):
        raise QuantError(f"{name} must be a number of GiB, 0 or more, not {value!r}.")
    return int(value * 2**30)


def size_or_zero(size_gb: float) -> int:
    """The size in bytes. Any positive size gives at least 1, because 0 means that no size was given."""
    return max(gib_to_bytes("size_gb", size_gb), 1 if size_gb > 0 else 0)


def size_input(default: float, tooltip: str) -> Any:
    # The interface rounds what is typed to the decimals of the step, and a suggested size has three.
    return io.Float.Input("size_gb", default=default, min=0.0, max=4096.0, step=0.001, round=0.000001, tooltip=tooltip)


def auto_size_input(meaning_of_zero: str) -> Any:
    return size_input(0.0, f"The most that the weights may take, in GiB. {meaning_of_zero}")


def auto_cache_input() -> Any:
    tooltip = "The result is always cached. Connect Quantized Model Cache only to set the cache's limit first."
    return Cache.Input("cache", optional=True, tooltip=tooltip)


def effort_input() -> Any:
    tooltip = "How many prompts the node samples to calibrate: up to 3, 12 or 32. More take longer."
    return io.Combo.Input("effort", list(EFFORTS), default="normal", optional=True, advanced=True, tooltip=tooltip)


def auto_stock_input() -> Any:
    return io.Boolean.Input(
        "stock_formats_only",
        default=False,
        optional=True,
        advanced=True,
        tooltip="Use only formats that this ComfyUI's own loader opens, so that a saved file needs no custom nodes. "
        "Quality may be lower at the same size.",
    )


def recalibrate_input() -> Any:
    return io.Boolean.Input(
        "recalibrate",
        default=False,
        optional=True,
        advanced=True,
        tooltip="Calibrates again instead of using the cached calibration. Turn it off again after one run.",
    )


def lines_of(prompts: str) -> list[str]:
    return [line.strip() for line in prompts.splitlines() if line.strip()]


def report_output() -> Any:
    return io.String.Output("report", tooltip="The report on the node as text, with a line for each layer.")


def prefix_input(default: str) -> Any:
    return io.String.Input(
        "filename_prefix",
        default=default,
        tooltip="The file's name inside the output folder. It may contain %date:yyyy-MM-dd%. A number is added, so no "
        "file is ever overwritten.",
    )


def as_sent(node: Any, method: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """The method and its options as the prompt gave them.

    ComfyUI silently drops a method or an option that the dynamic combo does not list. They are restored here, so that a
    misspelt one is an error.
    """
    given = {"method": method} if method is None or isinstance(method, str) else dict(method)
    hidden = getattr(node, "hidden", None)
    sent = (getattr(hidden, "prompt", None) or {}).get(getattr(hidden, "unique_id", None), {}).get("inputs", {})
    dropped = {key.removeprefix("method."): value for key, value in sent.items() if key.partition(".")[0] == "method"}
    return dropped | {key: value for key, value in given.items() if value is not None}


def parse_rule(method: Mapping[str, Any], targets: str, excludes: str, with_keep: bool = False) -> Rule:
    options = dict(method)
    name, offered = options.pop("method", None), [*offered_methods(), KEEP] if with_keep else offered_methods()
    if name not in offered:
        raise QuantError(f"The method {name!r} is unknown to this node. Choose one of: {', '.join(offered)}.")
    rule = Rule(str(name), options, Names.parse(targets), Names.parse(excludes))
    rule.backend()
    return rule


def on_cpu(compute_device: str) -> bool:
    if compute_device not in COMPUTE_DEVICES:
        raise QuantError(f"Unknown compute_device {compute_device!r}. Choose one of: {', '.join(COMPUTE_DEVICES)}.")
    return compute_device == "cpu"
