"""Benchmark of the peak memory of `quant-core quantize`, for a small model and one four times as large."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import psutil
import torch
from memory import watching
from safetensors.torch import save_file
from timing import print_table

ROOT = Path(__file__).resolve().parent.parent
WIDTH = 2048


def _write_inputs(folder: Path, count: int) -> None:
    """Write a chain of layers in bf16, in Q8_0 and in compressed-tensors' NVFP4, and its calibration."""
    sys.path.insert(0, str(ROOT))
    import quant_core

    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH, bias=False)) for _ in range(count)))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=WIDTH**-0.5)
    calibration = quant_core.calibrate(model, [torch.randn(64, WIDTH)], memory=count << 21)
    quant_core.save_calibration(calibration, folder / "calibration.safetensors")
    weights = model.state_dict()
    save_file({key: value.bfloat16() for key, value in weights.items()}, folder / "float.safetensors")
    writer, kind, nvfp4 = gguf.GGUFWriter(folder / "q8.gguf", "flux"), gguf.GGMLQuantizationType.Q8_0, {}
    for key, value in weights.items():
        writer.add_tensor(key, gguf.quantize(np.asarray(value), kind), raw_dtype=kind)
        nvfp4[f"{key}_packed"] = torch.randint(256, (WIDTH, WIDTH // 2), dtype=torch.uint8)
        nvfp4[f"{key}_scale"] = torch.ones(WIDTH, WIDTH // 16).to(torch.float8_e4m3fn)
        nvfp4[f"{key}_global_scale"] = torch.ones(1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    save_file(nvfp4, folder / "nvfp4.safetensors")


def _measure(folder: Path, line: str) -> int:
    arguments = [str(folder / word) if "." in word and not word[0].isdigit() else word for word in line.split()]
    command = [sys.executable, "-m", "quant_core", *arguments]
    with (
        subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as child,
        watching(psutil.Process(child.pid)) as peak,
    ):
        errors = child.communicate()[1]
    if child.returncode:
        raise SystemExit(errors)
    return peak.bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24, help="the number of layers in the small model")
    least = parser.parse_args().layers
    peaks: dict[str, list[int]] = {}
    for count in (least, 4 * least):
        size = count * WIDTH**2 * 8.2 / 8 / 2**30
        lines = {
            "From bf16": "float.safetensors",
            "--requantize, from Q8_0": "q8.gguf --requantize",
            "--requantize, from compressed-tensors' NVFP4": "nvfp4.safetensors --requantize",
            "--size-gb": f"float.safetensors --calibration calibration.safetensors --formats int8 --size-gb {size}",
        }
        with tempfile.TemporaryDirectory() as name:
            _write_inputs(Path(name), count)
            for label, line in lines.items():
                peaks.setdefault(label, []).append(_measure(Path(name), f"quantize {line} out.safetensors --force"))
    rows = [
        [label, f"{small / 1e9:.2f}", f"{large / 1e9:.2f}", f"{large / small:.2f}"]
        for label, (small, large) in peaks.items()
    ]
    print_table("Peak private memory in GB", ["To int8", f"{least} layers", f"{4 * least} layers", "Ratio"], rows)


if __name__ == "__main__":
    main()
