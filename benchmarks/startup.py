"""Benchmark of the time that the pack adds to ComfyUI's start, measured in fresh processes."""

import argparse
import asyncio
import importlib
import logging
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


async def _load(pack: str) -> float:
    """Time the loading of the pack, after importing ComfyUI's server and own nodes as a real start does."""
    sys.path.insert(0, os.environ["COMFYUI_ROOT"])
    importlib.import_module("comfy.cli_args").args.cpu = True
    importlib.import_module("utils.install_util")  # As in main.py: later, `utils` would be found in `comfy/`.
    nodes = importlib.import_module("nodes")
    importlib.import_module("server")
    logging.disable(logging.WARNING)  # One stock node warns that no server is running.
    await nodes.init_extra_nodes(init_custom_nodes=False, init_api_nodes=False)
    logging.disable(logging.NOTSET)
    sys.dont_write_bytecode = False
    start = time.perf_counter()
    if not await nodes.load_custom_node(pack):
        sys.exit("ComfyUI could not load the pack.")
    return time.perf_counter() - start


def startup_cost(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        pack = Path(folder) / "quant-core"
        shutil.copytree(ROOT, pack, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests", "demo_output"))
        command = [sys.executable, "-B", __file__, "--load", str(pack)]
        first, *later = (float(subprocess.check_output(command, cwd=folder).split()[-1]) for _ in range(rounds + 1))
    print("\nSeconds that the pack adds to ComfyUI's start\n\n| Start | Seconds |\n| --- | --- |")
    print(f"| The first, which compiles its bytecode | {first:.2f} |")
    print(f"| Later ones, the median of {rounds} | {statistics.median(later):.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument("--load", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if "COMFYUI_ROOT" not in os.environ:
        parser.error("set COMFYUI_ROOT to a ComfyUI checkout")
    if options.load:
        print(asyncio.run(_load(options.load)))
    else:
        startup_cost(options.rounds)
