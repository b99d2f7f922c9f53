"""Run the benchmarks on the device that is present, and print Markdown tables."""

import argparse
import importlib
import platform
import sys
from pathlib import Path

import torch

PARTS = ("int8", "lora", "size")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="run one part")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    parser.add_argument("--rounds", type=int, default=7, choices=range(1, 100), metavar="N")
    parser.add_argument("--tokens", type=int, default=1024, choices=range(512, 65537), metavar="N")
    options = parser.parse_args()

    sys.path.append(str(Path(__file__).resolve().parent.parent))
    layer, block = importlib.import_module("layer"), importlib.import_module("block")
    if torch.cuda.is_available() and not options.cpu:
        device, dtype, name = torch.device("cuda", 0), torch.bfloat16, torch.cuda.get_device_name(0)
    else:
        device, dtype = torch.device("cpu"), torch.float32
        name = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    print(f"{name}; torch {torch.__version__}; medians of {options.rounds} alternating runs")
    torch.manual_seed(0)
    if options.only in (None, "int8"):
        layer.int8_speed(device, dtype, options.tokens, options.rounds)
    if options.only in (None, "lora"):
        block.lora_cost(device, dtype, options.tokens, options.rounds)
    if options.only in (None, "size"):
        layer.size_and_error(device)


if __name__ == "__main__":
    main()
