"""Usage: peak_memory.py FOLDER quantize|load NAME. Prints private memory's peak and last growth, and the size."""

import re
import sys
import threading
import time
from pathlib import Path

import host


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def watch(readings):
    while True:
        readings.append(private_bytes())
        time.sleep(0.001)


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
