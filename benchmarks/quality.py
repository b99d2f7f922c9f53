"""Measure quality against size on small trained models. Prints Markdown tables, and draws plots and pictures."""

import argparse
import functools
import importlib
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import comfy_host
import torch
from quality_plot import Curves, draw_quality

PARTS = ("diffusion", "t5", "llm", "flux", "widths", "modulation", "targets")
PLANS = (4.0, 4.5, 5.5, 6.5)
"""In bits for each weight."""
FEWER_PROMPTS = (4, 16, 64)
module = importlib.import_module


def _heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def _row(point: Any) -> Any:
    print(f"| {point.label} | {point.bits:.2f} | {' | '.join(f'{score:.1f}' for score in point.scores)} |", flush=True)
    return point


def _places(points: Sequence[Any]) -> list[tuple[float, float]]:
    return [(point.bits, point.scores[0]) for point in points]


def _formats(subject: Any) -> Curves:
    """Each format on all layers."""
    shared, calibration = module("quality_model"), subject.calibration
    print(f"\n{subject.title}, in dB\n{calibration}")
    _heading("Method", "Bits", *subject.columns)

    def rounded(label: str, rounding: Any, kind: object) -> Any:
        return _row(subject.rounded(label, functools.partial(rounding, kind)))

    def method(label: str, name: str, calibration: Any = None) -> Any:
        return _row(subject.method(label, name, calibration))

    curves = {
        "Calibrated ladder": [
            *(method(f"W{bits}A8, calibrated", name, calibration) for bits, name in shared.RUNGS.items()),
            method("int8, calibrated", shared.INT8, calibration),
        ],
        "The ladder as ComfyUI rounds it": [
            *(rounded(f"ComfyUI's W{bits}A8", shared.as_kitchen, bits) for bits in shared.RUNGS),
            method("ComfyUI's int8", shared.INT8),
        ],
        "GGUF": [rounded(f"GGUF {kind}", shared.as_gguf, kind) for kind in ("Q4_0", "Q5_0", "Q8_0")],
        "ComfyUI's NVFP4": [method("ComfyUI's NVFP4", "comfy_kitchen_nvfp4")],
        "Calibrated NVFP4": [method("NVFP4, calibrated", "fouroversix_nvfp4", calibration)],
    }
    method("W4A8", shared.RUNGS[4])
    method("Four-over-six NVFP4", "fouroversix_nvfp4")
    _row(subject.method("NF4", "bitsandbytes_nf4", compress_statistics=False))
    return {name: _places(points) for name, points in curves.items()}


def _plans(subject: Any, sizes: Sequence[float], suffix: str = "") -> Curves:
    return {"Fit to Memory": _places([_row(subject.fitted(f"Plan for {bits} bits{suffix}", bits)) for bits in sizes])}


def _diffusion(nodes: Any, output: Path) -> tuple[str, Curves]:
    subject, shared = module("quality_diffusion").Diffusion(), module("quality_model")
    curves = _formats(subject) | _plans(subject, PLANS[:3])
    subject.draw_sheet(("ComfyUI's NVFP4", "W3A8, calibrated", "W4A8, calibrated"), output / "diffusion.png")
    plain = module("quant_core").calibrate(subject.model, subject.batches(), probes=0)
    _row(subject.method("W4A8, plain GPTQ: no step weights, no Hessian over outputs", shared.RUNGS[4], plain))
    subject.include_shortcuts()
    _row(subject.method("ComfyUI's int8, with the shortcuts", shared.INT8))
    _row(subject.by_default("int8 by default, with the shortcuts", shared.INT8))
    _row(subject.method("int8 with balanced columns, with the shortcuts", shared.INT8, balance_columns=True))
    _plans(subject, (4.5,), ", with the shortcuts")
    return subject.title, curves


def _t5(nodes: Any, output: Path) -> tuple[str, Curves]:
    subject, four_bits = module("quality_text").Encoder(nodes), module("quality_model").RUNGS[4]
    curves = _formats(subject) | _plans(subject, PLANS)
    _row(
        subject.method("W4A8, calibrated, with balanced columns", four_bits, subject.calibration, balance_columns=True)
    )
    for bits in PLANS[2:]:
        _row(subject.fitted_as_by_position(f"Plan for {bits} bits, of W4A8 and int8", bits))
        _row(subject.by_position(f"By position for {bits} bits", bits))
    for count in FEWER_PROMPTS:
        _row(subject.method(f"W4A8, calibrated on {count} prompts", four_bits, subject.calibrate(count)))
    return subject.title, curves


def _llm(nodes: Any, output: Path) -> tuple[str, Curves]:
    subject = module("quality_llm").Decoder()
    return subject.title, _formats(subject) | _plans(subject, PLANS[:3])


def _targets(nodes: Any) -> None:
    targets = module("quality_targets")
    _heading("Target", "Measured", "Wanted", "")
    print(*targets.of_pictures(module("quality_diffusion").Diffusion()), sep="\n", flush=True)
    print(
        *targets.of_text(
            "T5-base with balanced columns",
            module("quality_text").Encoder(nodes),
            targets.T5_W4A8,
            balance_columns=True,
        ),
        sep="\n",
        flush=True,
    )
    print(*targets.of_text("SmolLM2", module("quality_llm").Decoder(), targets.SMOLLM_W4A8), sep="\n", flush=True)


def _flux(nodes: Any) -> None:
    file = module("devtools.demo_scene").trained_model(module("devtools.environment").prepare())
    results = module("quality_pictures").measure(nodes, file)
    _heading("The demo's Flux", "Size", "PSNR")
    for result in results[1:]:
        print(f"| {result.label} | {result.size / 2**20:.2f} MiB | {result.psnr:.1f} |", flush=True)


def _widths(nodes: Any) -> None:
    narrowed, four_bits = module("quality_widths").narrowed, module("quality_model").RUNGS[4]
    for subject in (module("quality_text").Encoder(nodes), module("quality_diffusion").Diffusion()):
        print(f"\n{subject.title}, in dB")
        _heading("W4A8, with blocks of", "Bits", *subject.columns)
        for parts in (12, 3, 1):
            _row(subject.method(f"1/{parts} of the width", four_bits, narrowed(subject.calibration, parts)))


def _modulation(nodes: Any) -> None:
    print("\nA narrow Qwen-Image: the error of W3A8 modulation layers, and Auto Quantize at the size of W4A8")
    _heading("Embedder", "Calibrated", "Swept", "Error at 3.5 bits", "Modulation, bits", "Others, bits", "dB")
    for is_smooth in (False, True):
        for row in module("quality_modulation").rows(nodes, is_smooth):
            print(f"| {' | '.join(row)} |", flush=True)
    print("\nQwen-Image at its real shapes and the size of W4A8, computed and not measured")
    _heading("Modulation", "Modulation, bits", "Others, bits")
    for label, own, others in module("plans").beside_modulation(nodes):
        print(f"| {label} | {own:.1f} | {others:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="diffusion, t5, llm and widths download 1.3 GB")
    add("--output", type=Path, default=comfy_host.ROOT / "benchmark_output", metavar="FOLDER")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    nodes = comfy_host.start(torch.device("cpu"))  # This also makes the library importable.
    sys.path.append(str(comfy_host.ROOT / "scripts"))
    logging.disable(logging.WARNING)
    module("comfy.utils").set_progress_bar_enabled(False)
    with torch.inference_mode():
        for name, measure in {"diffusion": _diffusion, "t5": _t5, "llm": _llm}.items():
            if name in options.only:
                draw_quality(*measure(nodes, options.output), options.output / f"quality_{name}.png")
        if "targets" in options.only:
            _targets(nodes)
        if "flux" in options.only:
            _flux(nodes)
        if "widths" in options.only:
            _widths(nodes)
        if "modulation" in options.only:
            _modulation(nodes)
    print(f"\nThe images are in {options.output}")


if __name__ == "__main__":
    main()
