"""Run the library's tests that touch comfy-kitchen against its newest release, which the next ComfyUI will pin."""

import subprocess
import tempfile

from . import REPOSITORY, DevError
from .environment import Environment

# comfy-kitchen's own methods, kernels and files, and one foreign weight inside its QuantizedTensor.
TOUCHING_KITCHEN = "(comfy or fouroversix_nvfp4 or bitsandbytes_nf4 or test_kernels or manual) and not test_fuzz"


def drift(environment: Environment) -> int:
    with tempfile.TemporaryDirectory() as folder:
        if environment.run("-m", "pip", "install", "--no-deps", "--target", folder, "comfy-kitchen"):
            raise DevError("pip could not fetch the newest comfy-kitchen (see above).")
        variables = environment.variables() | {"PYTHONPATH": folder}
        command = [str(environment.python), "-m", "pytest", "tests/library", "-k", TOUCHING_KITCHEN]
        return subprocess.run(command, cwd=REPOSITORY, env=variables, check=False).returncode
