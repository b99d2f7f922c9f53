"""Implements the command line's subcommands."""

import argparse
import contextlib
import functools
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..calibration import Calibration, load_calibration
from ..calibration.record import sample_rows
from ..checkpoints import convert
from ..checkpoints.completing import completed
from ..checkpoints.opening import OpenedFile, open_checkpoint
from ..checkpoints.parts import remove_parts_on_sigterm
from ..checkpoints.provenance import source_of
from ..comfy_format.backends import backends_of_comfyui
from ..comfy_format.gguf_shapes import true_shapes
from ..errors import QuantError, format_size, printable
from ..kernels import measurements
from ..machine import check_machine
from ..pipeline.imbalance import protect_unbalanced
from ..pipeline.loop import Outcome
from ..pipeline.report import Report
from ..planning import Layer, Names, Plan, Recipe, Rule
from ..planning.formats import LADDER
from ..planning.rules_file import method_name, parse_options, read_rules
from ..registry import QUANT_METHODS, describe_quant_method, find_method, gguf_advice
from ..sources.companions import with_companions
from ..sources.safetensors import read_only
from ..store.digests import SourceFiles
from ..support.devices import CPU, nvidia_capability, usable
from ..support.vocabulary import with_inputs
from ..version import VERSION
from . import inspect_file, quantize_file
from .file_plan import FileModel
from .output_error import OutputMeter
from .sizing import plan_for_size
from .terminal import as_json, progress_bar

_EXTENSIONS = (".safetensors", ".sft")


def _methods(options: argparse.Namespace) -> None:
    for name in QUANT_METHODS:
        describe_quant_method(name)


def _inspect(options: argparse.Namespace) -> None:
    data = inspect_file.contents(open_checkpoint(options.file, headers_only=True))
    print(as_json(data) if options.json else inspect_file.as_text(data))


def _is_among(path: Path, others: Iterable[Path]) -> bool:
    """Return whether the path is one of the other files. It is resolved first, as `new/../name` may not exist yet."""
    target = Path(os.path.realpath(path))
    return target.exists() and any(other.exists() and target.samefile(other) for other in others)


@dataclass(frozen=True)
class _InputFiles:
    """Opens a command's input files, and checks that they do not change meanwhile. Create it before opening them."""

    files: SourceFiles

    @classmethod
    def of(cls, *paths: Path | None) -> "_InputFiles":
        return cls(SourceFiles(file for path in paths if path for file in with_companions(path)))

    def open(self, source: Path, fast: bool = False) -> OpenedFile:
        opened = open_checkpoint(source, fast, reader=read_only, between=self.files.release_pages)
        return opened.reshaped(true_shapes(opened.tensors))

    def open_for_comfyui(self, source: Path, fast: bool = False) -> tuple[OpenedFile, list[str]]:
        """Open the file, and add the tokenizer, the config and other parts that ComfyUI expects inside it."""
        return completed(self.open(source, fast), source, lambda part: self.open(part, fast))

    @contextmanager
    def step(self, title: str = "") -> Iterator[Callable[[float], None]]:
        """Show a progress bar for one stage. The inputs are checked at 100%, before the output gets its final name."""
        with progress_bar(title) as show:

            def advance(share: float) -> None:
                show(share)
                self.files.release_pages()
                if share == 1:
                    self.files.check()

            yield advance


def _check_outputs(options: argparse.Namespace, outputs: Sequence[Path]) -> None:
    source: Path = options.input
    if options.output.suffix.lower() == ".gguf":
        raise QuantError(f"{gguf_advice(options.output.stem)} Give a name that ends in .safetensors.")
    inputs = [source, *with_companions(source), *(source.iterdir() if source.is_dir() else ())]
    for path in outputs:
        if path.is_dir():
            raise QuantError(f"{path} is a folder. Give the name of a file.")
        if _is_among(path, inputs):
            raise QuantError(f"{path} is the input, or part of it. Choose another name.")
        if path.exists() and not options.force:
            raise QuantError(f"{path} already exists. Choose another name, or pass --force.")
    if outputs[0].suffix.lower() not in _EXTENSIONS:  # ComfyUI chooses its reader by the file's extension.
        raise QuantError(f"{outputs[0]} would be a safetensors file. Give a name that ends in .safetensors.")


def _device(name: str) -> torch.device:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    return usable(default if name == "auto" else name) or CPU


def _check(options: argparse.Namespace) -> None:
    device = _device(options.device)
    half = torch.bfloat16 if nvidia_capability(device) >= (8, 0) else torch.float16
    dtype = torch.float32 if device.type == "cpu" else half
    host = "not running; the kernels are chosen as ComfyUI would choose them"
    with progress_bar() as advance, backends_of_comfyui(), tempfile.TemporaryDirectory() as folder:
        # With a file for the timings, kernels are chosen by their speed, as in ComfyUI.
        before = measurements.keep_in(Path(folder, "measurements.json"))
        try:
            report = check_machine(device, dtype, host, Path.cwd(), advance)
        finally:
            measurements.keep_in(before)
    print(report)


def _recipe(options: argparse.Namespace) -> Recipe:
    targets, excludes = (Names.parse("\n".join(texts)) for texts in (options.target_modules, options.exclude_modules))
    method = method_name(options.method)
    main = Rule(method, parse_options(method, options.option), targets, excludes)
    return Recipe(main, read_rules(options.rules) if options.rules else (), options.protect_sensitive)


def _formats(text: str | None) -> Sequence[Rule]:
    names = [method_name(name) for name in re.split(r"[,\s]+", text or "") if name]
    for name in names:
        find_method(name)
    return [Rule(name) for name in names] or LADDER


def _rows_of(model: FileModel, advance: Callable[[float], None], layer: Layer) -> torch.Tensor:
    advance(model.layers.index(layer) / len(model.layers))
    return sample_rows(model.weight_of(layer))


def _plan(
    options: argparse.Namespace,
    model: FileModel,
    recipe: Recipe,
    calibration: Calibration | None,
    facts: dict[str, Any],
    input_files: _InputFiles,
) -> tuple[Plan, list[str]]:
    """Return the plan, and the lines that the report should have about it."""
    device = _device(options.device)
    if options.size_gb is None or calibration is None:
        with input_files.step("Checking the layers") as advance:
            return protect_unbalanced(model.plan(recipe, device), functools.partial(_rows_of, model, advance)), []
    # With --requantize, a file that already has the default method may still be made smaller.
    if not options.requantize:
        quantize_file.require_work(model, model.plan(recipe, None))
    budget, formats = int(options.size_gb * 2**30), _formats(options.formats)
    with input_files.step("Planning") as advance:
        plan, noise = plan_for_size(model, recipe, calibration, budget, formats, facts, device, advance)
    if not noise:
        return plan, [f"Fitted to {format_size(budget)}."]
    predicted = f"a predicted signal-to-noise ratio of {-10 * math.log10(noise):.1f} dB in the output"
    if model.opened.dialects:
        predicted += ", including the typical error of the formats that the input is quantized in"
    return plan, [f"Fitted to {format_size(budget)}, with {predicted}."]


def _print_report(options: argparse.Namespace, report: Report, size: int, origin: dict[str, Any]) -> None:
    if options.json:
        output = str(options.output) if options.output else None
        written = {"output": output, "file_size": size, "dry_run": options.dry_run}
        print(as_json({**written, **origin, **report.data()}))
        return
    print(str(report) if options.layers or options.dry_run else str(report).partition("\n\n")[0])
    if options.dry_run:
        print(f"\nThe file would take {format_size(size)} ({size:,} bytes). Nothing was written.")
    else:
        print(printable(f"Wrote {options.output} ({format_size(size)})."))


def _quantize(options: argparse.Namespace) -> None:
    recipe, device, input_files = (
        _recipe(options),
        _device(options.device),
        _InputFiles.of(options.input, options.calibration),
    )
    if not options.dry_run:
        if _is_among(options.output, filter(None, (options.rules, options.calibration))):
            raise QuantError(f"{options.output} is one of the inputs. Choose another name.")
        _check_outputs(options, [options.output])
    calibration = load_calibration(options.calibration) if options.calibration else None
    opened, supplied = input_files.open_for_comfyui(options.input, fast=True)  # As in Load and Quantize.
    model = FileModel(opened, options.requantize)
    if calibration:
        calibration = quantize_file.calibration_for(model, calibration)
    facts: dict[str, Any] = {"source": source_of(options.input), "calibrated": False}
    plan, notes = _plan(options, model, model.with_file_prefix(recipe), calibration, facts, input_files)
    quantize_file.require_work(model, plan)
    inputs_of = quantize_file.calibrated_inputs(model, plan, calibration)
    meter = OutputMeter(model, plan, calibration) if calibration else None
    facts["calibrated"] = quantize_file.is_calibrated(model, plan, inputs_of)
    output, outcomes, warnings = model.output(plan, facts), dict[str, Outcome](), list[str]()
    if options.dry_run:
        facts["source"] = {"name": facts["source"]["name"]}
    else:
        with input_files.step("Computing the input's SHA-256") as advance:
            facts["source"] = source_of(options.input, advance)
        output = model.output(plan, facts)
        with input_files.step() as advance:
            outcomes, warnings = quantize_file.write(
                model, plan, output, options.output, inputs_of, meter, device, options.force, advance
            )
    report = quantize_file.report_on(model, plan, output, outcomes)
    report.facts[:0], report.warnings[:0] = notes + supplied, warnings
    if meter:
        meter.add_to(report)
    if options.rules and not recipe.rules:
        report.surprises.insert(0, f"{options.rules.name} holds no rule, so it had no effect. Write one rule per line.")
    origin = {"version": VERSION, **facts, "oldest_comfyui": output.loader.oldest_host()}
    _print_report(options, report, output.size, origin)


def _dequantize(options: argparse.Namespace) -> None:
    _check_outputs(options, [options.output])
    input_files = _InputFiles.of(options.input)
    with input_files.step() as advance:
        opened, dtype = input_files.open(options.input), getattr(torch, options.dtype)
        convert.dequantize(opened, options.output, dtype, options.force, advance)
    print(f"Wrote {printable(str(options.output))} ({format_size(options.output.stat().st_size)}).")


def _convert(options: argparse.Namespace) -> None:
    path: Path = options.output
    as_folder = options.dialect == "compressed-tensors" and path.suffix.lower() not in _EXTENSIONS
    outputs = [path / "model.safetensors", path / "config.json"] if as_folder else [path]
    _check_outputs(options, outputs)
    input_files, is_new = _InputFiles.of(options.input), not path.exists()
    try:
        with input_files.step() as advance:
            for_comfyui = options.dialect == "comfyui"
            opened = input_files.open_for_comfyui(options.input)[0] if for_comfyui else input_files.open(options.input)
            convert.convert(opened, outputs[0], options.dialect, options.force, advance, *outputs[1:])
    except BaseException:
        if as_folder and is_new:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise
    size = format_size(outputs[0].stat().st_size)
    print(f"Wrote {printable(str(path))} ({size}), with {len(opened.dialects)} quantized layers.")


_FLAGS = {
    "target_modules": "--target-modules",
    "exclude_modules": "--exclude-modules",
    "protect_sensitive": "pass --no-protect-sensitive",
    "size_gb": "--size-gb",
    "requantize": "--requantize",
}
_COMMANDS = {
    "methods": _methods,
    "check": _check,
    "inspect": _inspect,
    "quantize": _quantize,
    "dequantize": _dequantize,
    "convert": _convert,
}


def run(options: argparse.Namespace) -> int:
    if hasattr(sys.stdout, "reconfigure"):  # A Windows pipe cannot encode every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    remove_parts_on_sigterm()
    try:
        with with_inputs(**_FLAGS):
            _COMMANDS[options.command](options)
    except BrokenPipeError:
        return 0
    except (QuantError, OSError, torch.OutOfMemoryError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
