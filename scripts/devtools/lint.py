"""The lint command: ruff on everything, mypy and import-linter on the source, and deno on the JavaScript."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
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
        check_layers(environment.python, REPOSITORY),
    ]
    return int(any(statuses))


@contextmanager
def _staged(checkout: Path) -> Iterator[Path]:
    """A copy of the source that is laid out the way the code is imported.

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
        yield stage


def _run_staged(checkout: Path, *command: str | Path) -> int:
    with _staged(checkout) as stage:
        result = subprocess.run(
            command, cwd=stage, stdout=subprocess.PIPE, encoding="utf-8", errors="replace", check=False
        )
    say(re.sub(rf"(?m)^{PACK}[/\\]", "", result.stdout).rstrip())
    return result.returncode


def check_types(python: Path, checkout: Path) -> int:
    options = [f"--config-file={checkout / 'pyproject.toml'}", f"--cache-dir={checkout / '.mypy_cache'}"]
    return _run_staged(checkout, python, "-m", "mypy", *options, ".")


def check_layers(python: Path, checkout: Path) -> int:
    script = "from importlinter.cli import lint_imports_command; lint_imports_command()"
    return _run_staged(
        checkout, python, "-X", "utf8", "-c", script, "--no-cache", "--no-logo", checkout / "pyproject.toml"
    )
