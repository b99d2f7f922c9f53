"""Usage: peak_memory.py FOLDER quantize|load NAME. Prints private memory's peak and last growth, and the size."""

import sys
import threading
from pathlib import Path

import host
from private_memory import private_bytes, watch

if __name__ == "__main__":
    folder, job, name = sys.argv[1:]
    host.use_folder(Path(folder))
    host.load_pack()
    source = host.load_stock(name) if job == "quantize" else None
    readings = [private_bytes()]
    threading.Thread(target=watch, args=(readings,), daemon=True).start()
    model = host.quantize(source) if source else host.load_prequantized(name)
    if source:
        host.save(model)
    print(max(readings) - readings[0], private_bytes() - readings[0], model.model_size())
