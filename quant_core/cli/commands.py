"""The subcommands and their arguments."""

import argparse
import math
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from ..calibration import load_calibration
from ..checkpoints import convert
from ..checkpoints.identity import SourceFiles
from ..checkpoints.opening import Opened, open_checkpoint, packed_if_fp8
from ..checkpoints.parts import remove_parts_on_sigterm
from ..comfy_format.backends import backends_of_comfyui
from ..errors import QuantError, format_size
from ..kernels import measurements
from ..layouts import label
from ..machine import check_machine
from ..planning import Names, Recipe, Rule
from ..planning.plan import DEFAULT_METHOD
from ..planning.rules_file import method_name, parse_options, read_rules
from ..registry import QUANT_METHODS, describe_quant_method
from ..sources.folders import files_of
from ..sources.safetensors import read_only
from ..support.devices import CPU, nvidia_capability, usable
from ..tensor import is_packed, true_bytes, unwrap
from .quantize_file import quantize_file
from .terminal import printable, progress_bar

_ENDINGS = (".safetensors", ".sft")


def _methods(options: argparse.Namespace) -> None:
    for name in QUANT_METHODS:
        describe_quant_method(name)


def _inspect(options: argparse.Namespace) -> None:
    opened = open_checkpoint(options.file, headers_only=True)
    tensors = {key: packed_if_fp8(value) for key, value in opened.tensors.items()}
    rows = []
    for key, weight in ((key, unwrap(value)) for key, value in tensors.items() if is_packed(value)):
        kind = f"{opened.dialects.get(key, 'plain')}: {weight.method or label(weight)}"
        rows.append((key.removesuffix(".weight"), kind, weight.shape, 8 * weight.nbytes / math.prod(weight.shape)))
    size, count = sum(map(true_bytes, tensors.values())), sum(value.numel() for value in tensors.values())
    lines = [f"{opened.name}: {count:,} weights in {format_size(size)}, {8 * size / max(1, count):.2f} bits each"]
    lines += [f"{layers} layers in {kind}" for kind, layers in Counter(row[1] for row in rows).items()]
    lines += [f"{len(tensors) - len(rows)} tensors are not quantized", ""]
    width = min(100, max((len(row[0]) for row in rows), default=0))
    lines += [
        f"{name:<{width}}  {' x '.join(map(str, shape))}  {kind}, {bits:.2f} bits" for name, kind, shape, bits in rows
    ]
    print(printable("\n".join(lines).rstrip()))


def _is_among(path: Path, others: Iterable[Path]) -> bool:
    """`new/../name` is `name` as soon as the folder `new` has been made for it."""
    target = Path(os.path.realpath(path))
    return target.exists() and any(other.exists() and target.samefile(other) for other in others)


@contextmanager
def _progress(source: Path) -> Iterator[Callable[[float], None]]:
    """Enter it before the source is opened. Its last step comes before the output gets its name."""
    files = SourceFiles(files_of(source))
    with progress_bar() as show:

        def advance(share: float) -> None:
            show(share)
            files.release_pages()
            if share == 1:
                files.check()

        yield advance


def _open_for(options: argparse.Namespace, outputs: Sequence[Path], fast: bool = False) -> Opened:
    source: Path = options.input
    inputs = [source, *files_of(source), *(source.iterdir() if source.is_dir() else ())]
    for path in outputs:
        if path.is_dir():
            raise QuantError(f"{path} is a folder. Give the name of a file.")
        if _is_among(path, inputs):
            raise QuantError(f"{path} is the input, or part of it. Choose another name.")
        if path.exists() and not options.force:
            raise QuantError(f"{path} already exists. Choose another name, or pass --force.")
    if outputs[0].suffix.lower() not in _ENDINGS:  # ComfyUI chooses its reader by the ending.
        raise QuantError(f"{outputs[0]} would be a safetensors file. Give a name that ends in .safetensors.")
    return open_checkpoint(source, fast, reader=read_only)


def _device(name: str) -> torch.device:
    found = "cuda" if torch.cuda.is_available() else "cpu"
    return usable(found if name == "auto" else name) or CPU


def _check(options: argparse.Namespace) -> None:
    device = _device(options.device)
    half = torch.bfloat16 if nvidia_capability(device) >= (8, 0) else torch.float16
    dtype, host = (
        torch.float32 if device.type == "cpu" else half,
        "not running; its usual choice of backends is imitated",
    )
    with progress_bar() as advance, backends_of_comfyui(), tempfile.TemporaryDirectory() as folder:
        before = measurements.keep_in(Path(folder, "measurements.json"))  # So that kernels are timed, as in ComfyUI.
        try:
            report = check_machine(device, dtype, host, Path.cwd(), advance)
        finally:
            measurements.keep_in(before)
    print(report)


def _quantize(options: argparse.Namespace) -> None:
    targets, excludes = (Names.parse("\n".join(texts)) for texts in (options.target_modules, options.exclude_modules))
    main_rule = Rule(options.method, parse_options(options.method, options.option), targets, excludes)
    recipe = Recipe(main_rule, read_rules(options.rules) if options.rules else (), options.protect_sensitive)
    device = _device(options.device)
    if _is_among(options.output, filter(None, (options.rules, options.calibration))):
        raise QuantError(f"{options.output} is one of the inputs. Choose another name.")
    calibration = load_calibration(options.calibration) if options.calibration else None
    with _progress(options.input) as advance:
        opened = _open_for(options, [options.output], fast=True)  # As Load and Quantize does.
        report = quantize_file(opened, options.output, recipe, device, options.force, advance, calibration)
    print(printable(str(report) if options.layers else str(report).partition("\n\n")[0]))
    print(f"Wrote {options.output} ({format_size(options.output.stat().st_size)}).")


def _dequantize(options: argparse.Namespace) -> None:
    with _progress(options.input) as advance:
        opened, dtype = _open_for(options, [options.output]), getattr(torch, options.dtype)
        convert.dequantize(opened, options.output, dtype, options.force, advance)
    print(f"Wrote {options.output} ({format_size(options.output.stat().st_size)}).")


def _convert(options: argparse.Namespace) -> None:
    path: Path = options.output
    as_folder = options.dialect == "compressed-tensors" and path.suffix.lower() not in _ENDINGS
    outputs = [path / "model.safetensors", path / "config.json"] if as_folder else [path]
    with _progress(options.input) as advance:
        opened = _open_for(options, outputs)
        convert.convert(opened, outputs[0], options.dialect, options.force, advance)
    if as_folder:
        outputs[1].write_text(convert.config_of(outputs[0]), encoding="utf-8")
    print(f"Wrote {path} ({format_size(outputs[0].stat().st_size)}), with {len(opened.dialects)} quantized layers.")


def _dialect(text: str) -> str:
    name = text.strip().lower().replace("_", "-")
    return "comfyui" if name == "comfy" else name


def _add_recipe(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--method", type=method_name, default=DEFAULT_METHOD, help="see `quant-core methods`; default: %(default)s")
    add("--option", action="append", default=[], metavar="NAME=VALUE", help="one of the method's options")
    add("--rules", type=Path, metavar="FILE", help="other methods for some layers: lines like 'keep: final_layer'")
    add("--calibration", type=Path, metavar="FILE", help="from Save Calibration; lowers the error of the output")
    add("--target-modules", action="append", default=[], metavar="NAMES", help="the layers to take; default: all")
    add("--exclude-modules", action="append", default=[], metavar="NAMES", help="the layers to leave")
    add(
        "--protect-sensitive",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="keep the layers of the family's preset in float",
    )
    add("--device", default="auto", help="where each layer is packed, such as cpu or cuda:1; default: a GPU if any")
    add("--layers", action="store_true", help="list every layer in the summary")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("quant-core", description="Quantize, inspect and convert checkpoints.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("methods", help="list the methods and their options").set_defaults(run=_methods)
    check = commands.add_parser("check", help="say which methods are right and fast on this machine")
    check.add_argument("--device", default="auto", help="such as cpu or cuda:1; default: a GPU if any")
    check.set_defaults(run=_check)
    inspect = commands.add_parser("inspect", help="list a checkpoint's quantized layers, from its headers alone")
    inspect.add_argument("file", type=Path, help="a file, or a folder of shards")
    inspect.set_defaults(run=_inspect)
    quantize = commands.add_parser("quantize", help="quantize a checkpoint of any size, one layer at a time")
    _add_recipe(quantize)
    quantize.set_defaults(run=_quantize)
    dequantize = commands.add_parser("dequantize", help="write a checkpoint with float weights")
    dequantize.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="of the decoded weights; the default, float32, loses nothing",
    )
    dequantize.set_defaults(run=_dequantize)
    converter = commands.add_parser("convert", help="store the same codes in another dialect, or refuse")
    converter.add_argument("--dialect", type=_dialect, choices=list(convert.TARGETS), required=True)
    converter.set_defaults(run=_convert)
    for command in (quantize, dequantize, converter):
        command.add_argument("input", type=Path, help="a file, or a folder of shards")
        command.add_argument("output", type=Path, help="a .safetensors file")
        command.add_argument("--force", action="store_true", help="replace the output if it exists")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if hasattr(sys.stdout, "reconfigure"):  # A Windows pipe cannot encode every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    remove_parts_on_sigterm()
    try:
        options.run(options)
    except BrokenPipeError:
        return 0
    except (QuantError, OSError, torch.OutOfMemoryError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
