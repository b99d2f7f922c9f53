"""The subcommands' arguments. Nothing here imports torch."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import printable
from ..registry import DEFAULT_METHOD, SHORT_NAMES
from ..version import VERSION

DIALECTS = ("comfyui", "compressed-tensors")


class _Given(argparse.Action):
    """Also notes that the flag was given, since its default may be typed too."""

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
        action=_Given,
        default=DEFAULT_METHOD,
        help=f"{', '.join(SHORT_NAMES)}, or any that `quant-core methods` lists; default: int8",
    )
    add("--option", action="append", default=[], metavar="NAME=VALUE", help="one of the method's options")
    add("--rules", type=Path, metavar="FILE", help="other methods for some layers: lines like 'keep: final_layer'")
    add("--calibration", type=Path, metavar="FILE", help="from Save Calibration; lowers the error of the output")
    add("--size-gb", type=_size, metavar="GIB", help="choose each layer's method for a file of at most this size")
    add("--formats", metavar="METHODS", help="those that --size-gb chooses among; default: w3a8,w4a8,w5a8,w6a8,int8")
    add("--requantize", action="store_true", help="also take the layers that are already quantized")
    add("--target-modules", action="append", default=[], metavar="NAMES", help="the layers to take; default: all")
    add("--exclude-modules", action="append", default=[], metavar="NAMES", help="the layers to leave")
    add(
        "--protect-sensitive",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="keep the layers of the family's preset in float",
    )
    add("--device", default="auto", help="where each layer is quantized, such as cpu or cuda:1; default: a GPU if any")
    add("--layers", action="store_true", help="list every layer in the summary")
    add("--dry-run", action="store_true", help="print the plan and the size, and write nothing")


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser("quant-core", description="Quantize, inspect and convert checkpoints.")
    root.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    commands = root.add_subparsers(required=True, metavar="COMMAND", dest="command")
    commands.add_parser("methods", help="list the methods and their options")
    check = commands.add_parser("check", help="say which methods are right and fast on this machine")
    check.add_argument("--device", default="auto", help="such as cpu or cuda:1; default: a GPU if any")
    inspect = commands.add_parser("inspect", help="list a checkpoint's origin and layers, from its headers alone")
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
        help="of the decoded weights; the default, float32, loses nothing",
    )
    converter = commands.add_parser("convert", help="store the same codes in another dialect, or refuse")
    converter.add_argument("--dialect", type=_dialect, choices=DIALECTS, required=True)
    for command in (quantize, dequantize, converter):
        command.add_argument("input", type=Path, help="a file, or a folder of shards")
        command.add_argument(
            "output", type=Path, nargs="?" if command is quantize else None, help="a .safetensors file"
        )
        command.add_argument("--force", action="store_true", help="replace the output if it exists")
    return root


def _fault(options: argparse.Namespace) -> str | None:
    if options.output is None and not options.dry_run:
        return "give the name of the output, or pass --dry-run"
    if options.size_gb is None:
        return "--formats lists what --size-gb chooses among; without it, use --method" if options.formats else None
    if options.calibration is None:
        return "--size-gb needs a --calibration, which tells what each layer's error costs; Save Calibration writes one"
    if options.has_method or options.option:
        return "--size-gb chooses the methods itself; in place of --method and --option, use --formats or --rules"
    return None


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    root = parser()
    options, left = root.parse_known_args(arguments)
    # argparse settles an optional positional at the first one, so an output that follows a flag is left over.
    if options.command == "quantize" and options.output is None and left and not left[0].startswith("-"):
        options.output = Path(left.pop(0))
    if left:
        root.error(printable(f"unrecognized arguments: {' '.join(left)}"))
    if options.command == "quantize" and (fault := _fault(options)):
        root.error(fault)
    return options
