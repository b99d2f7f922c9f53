"""ruff over everything, mypy over the source, and deno over the JavaScript."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from . import REPOSITORY, say
from .environment import Environment

PACK = "quant_core_pack"
# Where each piece of source goes in the tree that mypy reads.
STAGED = {
    "quant_core": "quant_core",
    "scripts": "scripts",
    "benchmarks": "benchmarks",
    "nodes": f"{PACK}/nodes",
    "__init__.py": f"{PACK}/__init__.py",
}


def lint(environment: Environment) -> int:
    """Run every check, even after one fails."""
    statuses = [
        environment.run("-m", "ruff", "check", "."),
        environment.run("-m", "ruff", "format", "--check", "."),
        environment.run("-m", "deno", "lint"),
        environment.run("-m", "deno", "fmt", "--check"),
        check_types(environment.python, REPOSITORY),
    ]
    return int(any(statuses))


def check_types(python: Path, checkout: Path) -> int:
    """Run mypy on a copy that is laid out the way the code is imported.

    In place, the root `__init__.py` would make everything part of one package named after the checkout's folder,
    which need not be an identifier. At run time only `nodes/` is in that package.
    """
    with tempfile.TemporaryDirectory() as temporary:
        stage = Path(temporary)
        (stage / PACK).mkdir()
        (stage / PACK / "__init__.py").touch()
        for name, place in STAGED.items():
            if (checkout / name).is_dir():
                shutil.copytree(checkout / name, stage / place, ignore=shutil.ignore_patterns("__pycache__"))
            elif (checkout / name).is_file():
                shutil.copy2(checkout / name, stage / place)
        options = [f"--config-file={checkout / 'pyproject.toml'}", f"--cache-dir={checkout / '.mypy_cache'}"]
        result = subprocess.run(
            [python, "-m", "mypy", *options, "."], cwd=stage, stdout=subprocess.PIPE, text=True, check=False
        )
    say(re.sub(rf"(?m)^{PACK}[/\\]", "", result.stdout).rstrip())
    return result.returncode
