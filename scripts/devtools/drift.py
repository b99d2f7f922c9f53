"""Run with the newest release of comfy-kitchen, which the next ComfyUI will pin."""

import dataclasses
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import DevError
from .environment import Environment

# comfy-kitchen's own methods, kernels and files, and one foreign weight inside its QuantizedTensor.
TOUCHING_KITCHEN = (
    "(comfy or ladder or fouroversix_nvfp4 or bitsandbytes_nf4 or test_kernels or manual) and not test_fuzz"
)
LADDER_IN_NODES = "ladder or w3a8 or w4a8 or w5a8 or w6a8"


@contextmanager
def newest_kitchen(environment: Environment) -> Iterator[Environment]:
    with tempfile.TemporaryDirectory() as folder:
        if environment.run("-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, "comfy-kitchen"):
            raise DevError("pip could not fetch the newest comfy-kitchen (see above).")
        yield dataclasses.replace(environment, overlay=Path(folder))


def drift(environment: Environment) -> int:
    with newest_kitchen(environment) as newest:
        selections = {"tests/library": TOUCHING_KITCHEN, "tests/nodes": LADDER_IN_NODES}
        statuses = [newest.run("-m", "pytest", "-n", "2", folder, "-k", names) for folder, names in selections.items()]
    return int(any(statuses))
