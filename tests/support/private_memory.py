"""The memory of this process that no file backs, on Linux."""

import re
import time
from pathlib import Path


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def watch(readings):
    while True:
        readings.append(private_bytes())
        time.sleep(0.001)
