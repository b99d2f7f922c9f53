"""The virtual environment that every command runs in. Each step can be interrupted and run again."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import REPOSITORY, DevError, say
from .host import chosen_host, host_requirements, pinned_host
from .links_and_locks import exclusive

TORCH = ("torch==2.14.1", "torchvision==0.29.1")
# PyPI's Windows builds of torch have no CUDA.
WINDOWS_CUDA_INDEX = "https://download.pytorch.org/whl/cu130"


@dataclass(frozen=True)
class Environment:
    """An interpreter with everything installed, a ComfyUI, and the folder for cached state."""

    python: Path
    host: Path
    home: Path
    overlay: Path | None = None
    """A folder of packages that take the place of the installed ones."""

    def variables(self) -> dict[str, str]:
        switches = dict.fromkeys(("PYTHONDONTWRITEBYTECODE", "PYTHONUTF8", "DENO_NO_UPDATE_CHECK"), "1")
        overlay = {"PYTHONPATH": str(self.overlay)} if self.overlay else {}
        return {**os.environ, "COMFYUI_ROOT": str(self.host), **switches, **overlay}

    def run(self, *arguments: str | Path) -> int:
        """Run the interpreter in the repository root, and give its exit status."""
        return subprocess.run([self.python, *arguments], cwd=REPOSITORY, env=self.variables(), check=False).returncode


def state_folder() -> Path:
    if chosen := os.environ.get("QUANT_CORE_HOME"):
        return Path(chosen).expanduser().resolve()
    if sys.platform == "win32":
        cache = Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")
    elif sys.platform == "darwin":
        cache = Path.home() / "Library" / "Caches"
    else:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache.resolve() / "quant-core"


def prepare() -> Environment:
    """Make whatever is missing. When nothing is, this only reads a few small files."""
    home = state_folder()
    host = chosen_host()
    with exclusive(home / "setup.lock"):
        python = ensure_venv(home / "venv")
        host = host or pinned_host(home, python)
        ensure_installed(home / "venv", installation_steps(host))
    return Environment(python, host, home)


def _interpreter(venv: Path) -> Path:
    return venv / "Scripts" / "python.exe" if sys.platform == "win32" else venv / "bin" / "python"


def _stamp(venv: Path) -> Path:
    return venv / "quant-core-installed.txt"


def _succeeds(*command: str | Path) -> bool:
    try:
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
    except OSError:
        return False


def ensure_venv(venv: Path) -> Path:
    """The interpreter of `venv`, which is made or repaired if need be."""
    python = _interpreter(venv)
    if python.exists() and _stamp(venv).exists():
        return python
    if not (venv / "pyvenv.cfg").exists() or not _succeeds(python, "-c", ""):
        say(f"Creating a Python environment in {venv}")
        subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", venv], check=False)
    _forget_half_installed(venv)
    if not _succeeds(python, "-m", "pip", "--version") and not _succeeds(python, "-m", "ensurepip"):
        raise DevError(
            f"Could not make an environment with pip in {venv}. On Debian and Ubuntu, install python3-venv. "
            "Otherwise delete that folder and run this command again."
        )
    return python


def _forget_half_installed(venv: Path) -> None:
    """Make pip reinstall interrupted packages. It trusts their metadata, but writes INSTALLER only at the very end."""
    for pattern in ("lib/python*/site-packages/*.dist-info", "Lib/site-packages/*.dist-info"):
        for metadata in list(venv.glob(pattern)):
            if not (metadata / "INSTALLER").exists():
                shutil.rmtree(metadata)


def installation_steps(host: Path) -> list[list[str]]:
    """Return the lines of a requirements file for each call of pip."""
    index = [f"--index-url {WINDOWS_CUDA_INDEX}"] if sys.platform == "win32" and shutil.which("nvidia-smi") else []
    ours = [
        line
        for name in ("requirements.txt", "requirements-dev.txt")
        for line in (REPOSITORY / name).read_text(encoding="utf-8").splitlines()
    ]
    # The torch pins are repeated, so that no other package's requirements can replace this torch.
    return [[*index, *TORCH], [*TORCH, *host_requirements(host), *ours]]


def ensure_installed(venv: Path, steps: Sequence[Sequence[str]]) -> None:
    """Run pip, unless the stamp says that exactly these steps were the last to finish."""
    stamp = _stamp(venv)
    wanted = "\n\n".join("\n".join(step) for step in steps)
    if stamp.exists() and stamp.read_text(encoding="utf-8") == wanted:
        return
    stamp.unlink(missing_ok=True)
    say("Installing packages. The first time, this takes several minutes and about 7 GB.")
    requirements = venv / "quant-core-step.txt"
    for step in steps:
        requirements.write_text("\n".join(step) + "\n", encoding="utf-8")
        if subprocess.run([_interpreter(venv), "-m", "pip", "install", "-r", requirements], check=False).returncode:
            raise DevError("pip failed (see above). Run this command again to go on from where it stopped.")
    requirements.unlink()
    stamp.write_text(wanted, encoding="utf-8")
