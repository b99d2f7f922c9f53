"""Run the library's tests against the newest comfy-kitchen, which the next ComfyUI will pin."""

import subprocess
import tempfile

from . import REPOSITORY, DevError
from .environment import Environment


def drift(environment: Environment) -> int:
    with tempfile.TemporaryDirectory() as folder:
        if environment.run("-m", "pip", "install", "--no-deps", "--target", folder, "comfy-kitchen"):
            raise DevError("pip could not fetch the newest comfy-kitchen (see above).")
        variables = environment.variables() | {"PYTHONPATH": folder}
        command = [str(environment.python), "-m", "pytest", "tests/library"]
        return subprocess.run(command, cwd=REPOSITORY, env=variables, check=False).returncode
