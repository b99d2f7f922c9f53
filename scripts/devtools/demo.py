"""The demo: one model in float, in int8, in 4 bits and from Auto Quantize, each sampled, saved and loaded again."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import DevError, say, workflows
from .demo_scene import SUBFOLDER, run_tool, set_scene
from .environment import Environment
from .links_and_locks import exclusive
from .server import Outputs, Server, running_server
from .workflows import Scene

AUTO = "Auto Quantize"
VARIANTS = {
    "float": None,
    "int8": "comfy_kitchen_int8_w8a8",
    "4-bit": "comfy_kitchen_nvfp4",
    "auto": AUTO,
}
# A variant is timed this many times, or until its runs have taken this many seconds.
TIMED_RUNS = 7
TIMED_SECONDS = 10.0
SHEET = "comparison.png"

_run_numbers = itertools.count()


@dataclass
class Result:
    """The measurements and pictures of one variant of the model."""

    label: str
    method: str | None
    model_bytes: int
    file_bytes: int
    seconds_per_step: float
    pictures: list[str]
    reloaded: list[str] = field(default_factory=list)
    psnr: float | None = None
    reload_equal: bool | None = None


def demo(environment: Environment, options: argparse.Namespace) -> int:
    output = options.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    # A failed run must not leave an earlier run's sheet to be taken for its own.
    (output / SHEET).unlink(missing_ok=True)
    with _base_folder(environment.home, keep=options.serve) as base:
        scene = set_scene(environment, options, base)
        say("Starting ComfyUI")
        cpu = options.cpu or not _has_gpu(environment)
        # The default cache drops results when memory is short, which would put a reload into a timed run.
        with running_server(environment, base, output / "server.log", cpu=cpu, flags=["--cache-classic"]) as server:
            if not server.has_node("QuantCoreQuantizeModel"):
                raise DevError(f"ComfyUI started, but could not load Quant Core. The reason is in {server.log}")
            results: list[Result] = []
            for label, method in VARIANTS.items():  # Auto Quantize's target size is that of the variant before it.
                results.append(
                    _measure(server, scene, label, method, output, results[-1].model_bytes if results else 0)
                )
            _compare(environment, results, output / SHEET)
            say(f"\n{format_table(results)}\n\nDevice: {server.device()}\nPictures: {output / SHEET}")
            if differing := [result.label for result in results if result.reload_equal is False]:
                raise DevError(f"The reloaded {' and '.join(differing)} model gave another picture than the original.")
            if options.serve:
                _serve(server, output)
    return 0


@contextlib.contextmanager
def _base_folder(home: Path, *, keep: bool) -> Iterator[Path]:
    """Provide the server's folder. It is permanent only with --serve, where the user may save work of their own."""
    if keep:
        with exclusive(home / "interface" / "in-use.lock"):
            yield home / "interface"
    else:
        # The system's temporary folder is often too small for a model.
        with tempfile.TemporaryDirectory(prefix="demo-", dir=home) as folder:
            yield Path(folder)


def _has_gpu(environment: Environment) -> bool:
    probe = "import torch; print(torch.cuda.is_available())"
    return subprocess.run([environment.python, "-c", probe], capture_output=True, check=False).stdout.strip() == b"True"


def _measure(server: Server, scene: Scene, label: str, method: str | None, output: Path, size: int) -> Result:
    say(f"{label}: sampling" if method is None else f"{label}: quantizing with {method}, sampling, saving, reloading")
    model = workflows.quantize(scene.model, method) if method else workflows.load_float(scene.model)
    model = workflows.auto_quantize(scene, size) if method == AUTO else model
    prefix = f"{SUBFOLDER}/{label}"
    # The user's own runs of this workflow save outside SUBFOLDER, which the next demo empties.
    _write(output / f"{label}.json", json.dumps(model | workflows.sample(scene, label), indent=2))

    # One step loads and quantizes the model and warms the kernels, outside the timed runs.
    first = server.run(model | workflows.sample(dataclasses.replace(scene, steps=1), f"{SUBFOLDER}/warm-up"))
    seconds: list[float] = []
    while len(seconds) < TIMED_RUNS and sum(seconds) < TIMED_SECONDS:
        outputs = server.run(model | workflows.sample(scene, prefix, next(_run_numbers)))
        seconds += outputs["stop"]["seconds"]
    pictures, reloaded = _pictures(server, outputs), []
    file = server.base / "models" / "diffusion_models" / scene.model

    if method is not None:
        report = "\n".join(first["model"]["text"])
        _write(output / f"{label}.txt", report)
        # The kernel explains the time: a fallback can be slower than float.
        for line in report.splitlines():
            if line.lstrip().startswith("Kernel"):
                say(line)
        saved = server.run(model | workflows.save(f"diffusion_models/{prefix}"))
        file = server.path_of(saved["save"]["files"][0])
        loader = workflows.load_prequantized(str(file.relative_to(server.base / "output" / "diffusion_models")))
        reloaded = _pictures(server, server.run(loader | workflows.sample(scene, f"{prefix}-reloaded")))
    per_step = statistics.median(seconds) / scene.steps
    return Result(label, method, outputs["stop"]["model_bytes"][0], file.stat().st_size, per_step, pictures, reloaded)


def _write(file: Path, text: str) -> None:
    file.write_text(text + "\n", encoding="utf-8")


def _pictures(server: Server, outputs: Outputs) -> list[str]:
    return [str(server.path_of(picture)) for picture in outputs["pictures"]["images"]]


def _compare(environment: Environment, results: Sequence[Result], sheet: Path) -> None:
    """Draw the sheet, and fill in each result's scores."""
    columns = [
        {
            "title": result.label,
            "notes": [
                result.method or "Load Diffusion Model",
                f"{format_size(result.model_bytes)}, {format_time(result.seconds_per_step)} per step",
            ],
            "pictures": result.pictures,
            "reloaded": result.reloaded,
        }
        for result in results
    ]
    scores = json.loads(run_tool(environment, "sheet", sheet, given=json.dumps(columns)))
    for result, score in zip(results, scores, strict=True):
        result.psnr, result.reload_equal = score["psnr"], score["reload_equal"]


def format_size(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def format_time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def format_table(results: Sequence[Result]) -> str:
    rows = [("Model", "Method", "In memory", "File", "Per step", "PSNR", "Reloaded")]
    rows += [
        (
            result.label,
            result.method or "-",
            f"{format_size(result.model_bytes)} ({result.model_bytes / results[0].model_bytes:.0%})",
            format_size(result.file_bytes),
            format_time(result.seconds_per_step),
            "-" if result.psnr is None else f"{result.psnr:.1f} dB",
            {None: "-", True: "equal", False: "DIFFERENT"}[result.reload_equal],
        )
        for result in results
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _serve(server: Server, output: Path) -> None:
    say(f"\nThe interface is at {server.url}\nDrop {output / 'auto.json'} on it to open that workflow.")
    say(f"What you save there goes to {server.base}\nPress Ctrl+C to stop.")
    with contextlib.suppress(KeyboardInterrupt):
        # On Windows, a wait with no timeout does not notice Ctrl+C.
        while server.process.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.process.wait(1)
        if server.process.returncode:
            raise server.failure(f"ComfyUI stopped with status {server.process.returncode}.")
