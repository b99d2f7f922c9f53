"""Benchmark of peak memory while a synthetic bf16 file with Flux.1's shapes is quantized.

Run as a script, this module measures Load and Quantize on one file; `large_file` starts it that way.
"""

import importlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import comfy_host
import psutil
import torch
from memory import private_bytes, watching
from timing import print_table

DEPTHS = {"a tenth of the blocks": (2, 4), "Flux.1": (19, 38)}
NODE_METHOD = "fouroversix_nvfp4"


def write_flux(path: Path, double: int, single: int) -> None:
    shapes = {f"double_blocks.{i}.img_attn.norm.key_norm.weight": (128,) for i in range(double)}
    shapes |= {f"single_blocks.{i}.linear1.weight": (1,) for i in range(single)}
    widths = {"img_in": 64, "txt_in": 4096, "vector_in.in_layer": 768, "guidance_in.in_layer": 256}
    skeleton = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    skeleton |= {f"{name}.weight": torch.empty(3072, width, device="meta") for name, width in widths.items()}
    config = importlib.import_module("comfy.model_detection").model_config_from_unet(skeleton, "")
    config.set_inference_dtype(torch.bfloat16, None)
    pool = (torch.randn(1_000_003) * 0.02).bfloat16()

    def values(key: str, form: torch.Tensor) -> torch.Tensor:
        return pool.repeat(form.numel() // len(pool) + 1)[: form.numel()].view(form.shape)

    forms = config.get_model({}, device="meta").diffusion_model.state_dict()
    importlib.import_module("quant_core.checkpoints.files").write_file(path, forms, {}, values)


def _run(*arguments: object) -> tuple[int, str]:
    """Run a Python command, and return its peak memory, including Python and torch, and its output."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, cwd=comfy_host.ROOT, stdout=subprocess.PIPE, text=True) as child:
        # On Windows a virtual environment's python only starts the real one.
        process = psutil.Process(child.pid)
        if sys.platform == "win32":
            psutil.wait_procs([process], timeout=1)
            process = (process.children() or [process])[0]
        with watching(process) as peak:
            output = child.communicate()[0]
    if child.returncode:
        raise SystemExit(f"{' '.join(command)} failed.")
    return peak.bytes, output


def large_file(device: torch.device) -> None:
    rows = []
    for label, depths in DEPTHS.items():
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "flux.safetensors"), Path(folder, "out.safetensors")
            write_flux(source, *depths)
            to_file, _ = _run("-m", "quant_core", "quantize", source, output, "--device", device)
            output.unlink()
            size, peak, kept, repeat = map(float, _run(__file__, source, device)[1].split()[-4:])
            figures = (source.stat().st_size, to_file, size, peak, kept)
            rows.append([label, *(f"{figure / 1e9:.2f}" for figure in figures), f"{repeat:.1%}"])
    header = ["Model", "File", "Peak of the command", "Node's result", "Peak growth", "Growth afterwards", "A repeat"]
    print_table(f"Private memory in GB: the default method to a file, and {NODE_METHOD} in the node", header, rows)


def _in_the_node(file: Path, device: torch.device) -> None:
    """Prints the result's size, the growth of memory at its peak and afterwards, and a repeat's share of the time."""
    node, process = comfy_host.start(device)["QuantCoreLoadAndQuantize"], psutil.Process()
    importlib.import_module("folder_paths").add_model_folder_path("diffusion_models", str(file.parent), True)
    times = [time.perf_counter()]
    with torch.inference_mode():
        with watching(process) as peak:
            model = node.execute(file.name, method={"method": NODE_METHOD})[0]
        kept = private_bytes(process) - peak.start
        times.append(time.perf_counter())
        node.execute(file.name, method={"method": NODE_METHOD})
    print(model.model_size(), peak.bytes - peak.start, kept, (time.perf_counter() - times[1]) / (times[1] - times[0]))


if __name__ == "__main__":
    _in_the_node(Path(sys.argv[1]), torch.device(sys.argv[2]))
