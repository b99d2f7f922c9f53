"""Usage: fresh_process.py pack|stock FOLDER NAME... Samples each file, and writes the results to FOLDER/results.pt."""

import sys
from pathlib import Path

import host
import torch

if __name__ == "__main__":
    loader, folder, *names = sys.argv[1:]
    host.use_folder(Path(folder))
    if loader == "pack":
        host.load_pack()
    results = {}
    for name in names:
        try:
            results[name] = host.sample(host.load_prequantized(name) if loader == "pack" else host.load_stock(name))
        except Exception as error:
            results[name] = repr(error)
    assert ("quant_core" in sys.modules) == (loader == "pack")
    torch.save(results, Path(folder) / "results.pt")
