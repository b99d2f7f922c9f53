"""Defines and parses the command line's arguments. Nothing here imports torch."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import printable
from ..registry import DEFAULT_METHOD, SHORT_NAMES
from ..version import VERSION

DIALECTS = ("comfyui", "compressed-tensors")


class _StoreMethod(argparse.Action):
    """Stores --method and records that it was given, since a user may also type the default value."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, values)
        namespace.has_method = True


def _dialect(text: str) -> str:
    name = text.strip().lower().replace("_", "-")
    return "comfyui" if name == "comfy" else name


def _size(text: str) -> float:
    try:
        size = float(text.strip().lower().removesuffix("gib").removesuffix("gb").replace(",", "."))
    except ValueError:
        size = math.nan
    if not 0 < size < 2**30:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size above 0, such as 7.5")
    return size


def _add_recipe(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    command.set_defaults(has_method=False)
    add(
        "--method",
        action=_StoreMethod,
        default=DEFAULT_METHOD,
        help=f"the method: {', '.join(SHORT_NAMES)}, or any that `quant-core methods` lists; default: int8",
    )
    add(
        "--option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="set one of the method's options, which `quant-core methods` lists; may be repeated",
    )
    add(
        "--rules",
        type=Path,
        metavar="FILE",
        help="a text file that gives some layers another method, with lines like 'keep: final_layer'",
    )
    add(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="a file from the Save Calibration node; it lowers the error of the model's output",
    )
    add(
        "--size-gb",
        type=_size,
        metavar="GIB",
        help="choose each layer's method so that the file is at most this size; needs --calibration",
    )
    add(
        "--formats",
        metavar="METHODS",
        help="the methods that --size-gb chooses among; default: w3a8,w4a8,w5a8,w6a8,int8",
    )
    add(
        "--requantize",
        action="store_true",
        help="also quantize the layers that are already quantized, which adds to their error",
    )
    add("--target-modules", action="append", default=[], metavar="NAMES", help="the layers to quantize; default: all")
    add("--exclude-modules", action="append", default=[], metavar="NAMES", help="the layers to leave unquantized")
    add(
        "--protect-sensitive",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="leave unquantized the layers that are known to be sensitive in this kind of model",
    )
    add("--device", default="auto", help="where each layer is quantized, such as cpu or cuda:1; default: a GPU if any")
    add("--layers", action="store_true", help="list every layer in the summary")
    add("--dry-run", action="store_true", help="print the plan and the size, and write nothing")


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser("quant-core", description="Quantize, inspect and convert checkpoints.")
    root.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    commands = root.add_subparsers(required=True, metavar="COMMAND", dest="command")
    commands.add_parser("methods", help="list the quantization methods and their options")
    check = commands.add_parser(
        "check", help="test which methods work correctly on this machine, and how fast they are"
    )
    check.add_argument(
        "--device", default="auto", help="the device to test, such as cpu or cuda:1; default: a GPU if any"
    )
    inspect = commands.add_parser(
        "inspect", help="list a checkpoint's layers and how it was made, without loading its weights"
    )
    inspect.add_argument("file", type=Path, help="a file, or a folder of shards")
    quantize = commands.add_parser("quantize", help="quantize a checkpoint of any size, one layer at a time")
    _add_recipe(quantize)
    for command in (inspect, quantize):
        command.add_argument("--json", action="store_true", help="print the report as JSON")
    dequantize = commands.add_parser("dequantize", help="write a checkpoint with float weights")
    dequantize.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="the dtype of the dequantized weights; the default, float32, loses nothing",
    )
    converter = commands.add_parser(
        "convert",
        help="rewrite a quantized checkpoint for another program without changing its weights, if that is possible",
    )
    converter.add_argument(
        "--dialect", type=_dialect, choices=DIALECTS, required=True, help="the file convention to write"
    )
    for command in (quantize, dequantize, converter):
        command.add_argument("input", type=Path, help="a file, or a folder of shards")
        command.add_argument(
            "output", type=Path, nargs="?" if command is quantize else None, help="a .safetensors file"
        )
        command.add_argument("--force", action="store_true", help="replace the output if it exists")
    return root


def _usage_error(options: argparse.Namespace) -> str | None:
    if options.output is None and not options.dry_run:
        return "give the name of the output, or pass --dry-run"
    if options.size_gb is None:
        return (
            "--formats lists the methods that --size-gb chooses among; without --size-gb, use --method"
            if options.formats
            else None
        )
    if options.calibration is None:
        return (
            "--size-gb needs a --calibration, which tells how sensitive each layer is; the Save Calibration node "
            "writes one"
        )
    if options.has_method or options.option:
        return "--size-gb chooses the methods itself; in place of --method and --option, use --formats or --rules"
    return None


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    root = parser()
    options, left_over = root.parse_known_args(arguments)
    # argparse settles an optional positional at the first one, so an output that follows a flag is left over.
    if options.command == "quantize" and options.output is None and left_over and not left_over[0].startswith("-"):
        options.output = Path(left_over.pop(0))
    if left_over:
        root.error(printable(f"unrecognized arguments: {' '.join(left_over)}"))
    if options.command == "quantize" and (problem := _usage_error(options)):
        root.error(problem)
    return options
