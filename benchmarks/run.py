"""Run the benchmarks on the device that is present. Prints Markdown tables, and draws a plot."""

import argparse
import importlib
import logging
import platform
from pathlib import Path

import comfy_host
import timing
import torch

PARTS = (
    *("layer", "ladder", "block", "small", "packing", "solver"),
    *("lora", "lycoris", "growth", "repeat", "startup", "generate"),
)
LONG_PARTS = ("file",)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        choices=(*PARTS, *LONG_PARTS),
        default=PARTS,
        help="the parts to run; 'file' needs 36 GB of temporary disk space",
    )
    add(
        "--methods",
        nargs="+",
        default=[""],
        metavar="TEXT",
        help="only the methods whose names contain one of these texts",
    )
    add("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    add("--busy", action="store_true", help="on a busy machine: use one thread, and report its shortest CPU time")
    add("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    add(
        "--tokens",
        type=int,
        default=1024,
        choices=range(512, 65537),
        metavar="N",
        help="tokens per call; the single layer is also timed with 1 and 4 x N",
    )
    add("--plot", type=Path, default=comfy_host.ROOT / "benchmark_output" / "speed.png", metavar="FILE")
    return parser


def main() -> None:
    options = _parser().parse_args()
    if options.busy:
        timing.allow_for_other_work()
    if torch.cuda.is_available() and not (options.cpu or options.busy):
        device, dtype, name = torch.device("cuda", 0), torch.bfloat16, torch.cuda.get_device_name(0)
    else:
        device, dtype = torch.device("cpu"), torch.float32
        name = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    nodes = comfy_host.start(device)  # This also makes the library importable.
    logging.disable(logging.WARNING)
    module, parts, tokens, rounds = importlib.import_module, set(options.only), options.tokens, options.rounds
    methods = [method for method in module("peers").runnable(device) if any(t in method for t in options.methods)]
    if not methods:
        raise SystemExit("No method that runs here has such a name. `quant-core methods` lists them.")
    print(f"{name}; torch {torch.__version__}; {'least' if options.busy else 'medians'} of {rounds} alternating runs")
    torch.manual_seed(0)
    if parts & {"layer", "block"}:
        speeds = module("layer").layer_speeds(methods, device, dtype, (1, tokens, 4 * tokens), rounds)
        title = f"Speed against {str(dtype).removeprefix('torch.')}: Linear 3072 x 3072, {tokens} tokens, {name}"
        module("speed_plot").draw_speeds(speeds, tokens, title, options.plot)
        print(f"\nThe plot is {options.plot}")
    if "ladder" in parts:
        module("layer").integer_limit(methods, device, dtype, (1, tokens, 4 * tokens), rounds)
    if "block" in parts:
        module("block").block_speeds(speeds, device, dtype, tokens, rounds)
    if "small" in parts:
        module("small_layers").step_times(nodes, methods, device, rounds)
    if "solver" in parts:
        module("solver").launches_per_column(methods, device)
    if "packing" in parts:
        module("quantizing_cost").packing_cost(methods, device, rounds)
    if "lora" in parts:
        module("block").lora_cost(device, dtype, tokens, rounds)
    if "lycoris" in parts:
        module("lycoris").bypass_speeds(device, dtype, (tokens // 2, 4 * tokens), rounds)
    if "growth" in parts:
        module("many_layers").growth(nodes, rounds)
    if "repeat" in parts:
        module("repeat").repeat_cost(nodes, rounds)
    if "startup" in parts:
        module("startup").startup_cost(rounds)
    if "generate" in parts:
        module("generate").token_speeds(nodes, device, rounds)
    if "file" in parts:
        module("large_file").large_file(device)


if __name__ == "__main__":
    main()
