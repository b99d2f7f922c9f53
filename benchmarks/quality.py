"""Measure quality against size on two small trained models. Prints Markdown tables, and draws a plot and pictures."""

import argparse
import importlib
import logging
import sys
from pathlib import Path
from typing import Any

import comfy_host
import torch
from quality_plot import draw_quality

PARTS = ("pictures", "methods", "prompts", "fit")
BUDGETS = (5.0, 5.5, 6.5, 7.5)
"""In bits for each weight."""
FEWER_PROMPTS = (4, 16, 64)


def _heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def _row(point: Any) -> Any:
    print(f"| {point.label} | {point.bits:.2f} | {point.prompts:.1f} dB | {point.prose:.1f} dB |", flush=True)
    return point


def _pictures(nodes: Any, output: Path) -> None:
    sys.path.append(str(comfy_host.ROOT / "scripts"))
    module = importlib.import_module
    file = module("devtools.demo_scene").trained_model(module("devtools.environment").prepare())
    results = module("quality_pictures").measure(nodes, file)
    _heading("The demo's Flux", "Size", "PSNR")
    for result in results[1:]:
        print(f"| {result.label} | {result.size / 2**20:.2f} MiB | {result.psnr:.1f} dB |", flush=True)
    module("quality_pictures").draw_sheet(results, output / "calibration.png")


def _text(nodes: Any, parts: set[str], output: Path) -> None:
    text = importlib.import_module("quality_text")
    encoder = text.Encoder(nodes)
    calibration, points = encoder.calibrate(), []
    print(f"\n{text.MODEL}\n{calibration}")
    _heading("Method", "Bits", "Prompts", "Prose")
    if "methods" in parts:
        points = [
            _row(encoder.method("ComfyUI's NVFP4", "comfy_kitchen_nvfp4")),
            _row(encoder.q4_0()),
            _row(encoder.method("NF4", "bitsandbytes_nf4", compress_statistics=False)),
            _row(encoder.method("Four-over-six", text.FOUR_BITS)),
            _row(encoder.method("Scale search", text.FOUR_BITS, scale_search=True)),
            _row(encoder.method("Calibrated", text.FOUR_BITS, calibration)),
            _row(encoder.method("int8", text.INT8)),
            _row(encoder.method("Calibrated int8", text.INT8, calibration)),
        ]
    if "prompts" in parts:
        for count in FEWER_PROMPTS:
            _row(encoder.method(f"Calibrated on {count} prompts", text.FOUR_BITS, encoder.calibrate(count)))
    if "fit" in parts:
        curves: dict[str, list[Any]] = {}
        for rounding, suffix in ((calibration, ", calibrated"), (None, ", scale search")):
            for bits in BUDGETS:
                for point in (encoder.fitted(bits, calibration, rounding), encoder.by_position(bits, rounding)):
                    point.label += suffix
                    curves.setdefault(point.label, []).append((_row(point).bits, point.prompts))
        marks = {point.label: (point.bits, point.prompts) for point in points}
        title = "T5-base encoder: signal-to-noise ratio of its output on the test prompts"
        draw_quality(curves, marks, title, output / "quality.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="all but pictures download T5-base, 0.9 GB")
    add("--output", type=Path, default=comfy_host.ROOT / "benchmark_output", metavar="FOLDER")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    nodes = comfy_host.start(torch.device("cpu"))  # This also makes the library importable.
    logging.disable(logging.WARNING)
    importlib.import_module("comfy.utils").set_progress_bar_enabled(False)
    with torch.inference_mode():
        if "pictures" in options.only:
            _pictures(nodes, options.output)
        if parts := set(options.only) - {"pictures"}:
            _text(nodes, parts, options.output)
    print(f"\nThe images are in {options.output}")


if __name__ == "__main__":
    main()
