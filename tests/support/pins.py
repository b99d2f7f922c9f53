"""The public interface as plain data, and the model of the files in `data/release_0_1`."""

import inspect

from torch import nn

import quant_core
from quant_core.registry import method_options

CALLS = ["quantize_model", "dequantize_model", "prepare_for_prequantized_load", "flatten_state_dict"]
CALLS += ["unflatten_state_dict", "is_quantized_linear"]


def small_model():
    return nn.Sequential(nn.Linear(128, 32), nn.Tanh(), nn.Linear(32, 16))


def arguments(function):
    return [
        [name, parameter.default is inspect.Parameter.empty]
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def signatures():
    """Each argument's name, and whether it is required."""
    public = {name: getattr(quant_core, name) for name in quant_core.__all__}
    public |= {f"QuantizeConfig.{name}": getattr(quant_core.QuantizeConfig, name) for name in CALLS}
    public |= {f"QuantBackend.{name}": f for name, f in vars(quant_core.QuantBackend).items() if name[0] != "_"}
    return {name: arguments(f) for name, f in public.items() if callable(f) and f is not quant_core.QuantError}


def methods():
    return {
        name: [[option.name, option.default, list(option.choices)] for option in method_options(name)]
        for name in quant_core.QUANT_METHODS
    }


def commands(parser):
    """The positional arguments, and each flag with its default."""
    found = {}
    for name, command in parser._subparsers._group_actions[0].choices.items():
        flags = {flag: action.default for action in command._actions for flag in action.option_strings}
        found[name] = [[action.dest for action in command._actions if not action.option_strings], flags]
    return found


def node(cls):
    """The inputs in their order, each with its type, its default and whether it is required; and the outputs."""
    inputs = [
        [name, str(spec[0]), spec[1].get("default"), group == "required"]
        for group in ("required", "optional")
        for name, spec in cls.INPUT_TYPES().get(group, {}).items()
    ]
    return {"inputs": inputs, "outputs": list(cls.RETURN_TYPES)}
