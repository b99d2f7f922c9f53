"""Run the library's file tests on Windows' own Python and wheels, under Wine.

That tests Windows' rules for file sharing and paths. It does not test NTFS or the commit charge.
"""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from . import REPOSITORY, DevError, say
from .environment import TORCH, Environment
from .links_and_locks import exclusive

PYTHON = "3.11"
"""From 3.12 on, Python asks WMI for the platform, which hangs under Wine."""
TESTS = ("cli", "folders", "gguf", "limits", "quantize_file", "released_library", "sources", "writing")
_DOWNLOADS = "test_the_tokenizer_is_rebuilt_from_the_metadata"
_LINKER = "x86_64-w64-mingw32-ld"
_PROGRAMS = {"wine": "Debian's wine", _LINKER: "Debian's binutils-mingw-w64-x86-64", "micromamba": "micromamba"}
_NEED_TORCH = ("torch", "bitsandbytes", "compressed")
_UNDECLARED = (
    "sympy",
    "networkx",
    "jinja2",
    "pydantic",
    "transformers",
    "loguru",
    "colorama",
    "win32-setctime",
    "sentencepiece",
)
"""Dependencies that must be named, because pip evaluates environment markers for this system and not for Windows."""
_RANDOM_NUMBERS = "LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng=advapi32.SystemFunction036\n"
"""Rust's standard library imports this function, which Wine 8 has under another name."""


def _run(*command: str | Path) -> None:
    if subprocess.run(command, check=False).returncode:
        raise DevError(f"{Path(command[0]).name} failed (see above). Run this command again.")


def _install(environment: Environment, python: Path) -> None:
    lines = [
        line
        for name in ("requirements.txt", "requirements-dev.txt")
        for line in (REPOSITORY / name).read_text("utf-8").splitlines()
    ]
    wanted = [TORCH[0], *(line for line in lines if ">=" in line or line.startswith(("pytest=", "compressed")))]
    wanted += _UNDECLARED
    stamp = python / "installed.txt"
    if stamp.exists() and stamp.read_text("utf-8").splitlines() == wanted:
        return
    say(f"Installing Python for Windows and its packages in {python}")
    shutil.rmtree(python, ignore_errors=True)
    _run("micromamba", "create", "-qy", "--platform", "win-64", "-c", "conda-forge", "-p", python, f"python={PYTHON}")
    for_windows = ("--platform", "win_amd64", "--python-version", PYTHON, "--only-binary=:all:", "--no-compile")
    target = ("--target", python / "Lib" / "site-packages")
    alone = [line for line in wanted if line.startswith(_NEED_TORCH)]
    for packages in (["--no-deps", *alone], [line for line in wanted if line not in alone]):
        _run(environment.python, "-m", "pip", "install", "-q", *for_windows, *target, *packages)
    (python / "random.def").write_text(_RANDOM_NUMBERS, encoding="utf-8")
    _run(_LINKER, "--shared", "-e", "0", python / "random.def", "-o", python / "bcryptprimitives.dll")
    stamp.write_text("\n".join(wanted), encoding="utf-8")


def windows(environment: Environment, arguments: Sequence[str]) -> int:
    """`arguments` go to pytest, in place of the usual files."""
    if missing := [package for program, package in _PROGRAMS.items() if not shutil.which(program)]:
        raise DevError(f"This command is for Linux, and needs {' and '.join(missing)}.")
    home = environment.home / "windows"
    with exclusive(home / "in-use.lock"):
        _install(environment, home / "python")
        variables = {name: value for name, value in os.environ.items() if name != "COMFYUI_ROOT"} | {
            "WINEPREFIX": str(home / "wine"),
            "WINEDEBUG": "-all",
            "WINEPATH": str(home / "python" / "Library" / "bin"),
            "WINEDLLOVERRIDES": "ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;mscoree,mshtml=",
            "KMP_AFFINITY": "disabled",
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        selected = arguments or [*(f"tests/library/test_{name}.py" for name in TESTS), "-k", f"not {_DOWNLOADS}"]
        command: list[str | Path] = ["wine", home / "python" / "python.exe", "-m", "pytest", "-p", "no:cacheprovider"]
        pipe = subprocess.PIPE  # Under Wine, Python does not start if a standard stream is a file.
        with subprocess.Popen(
            [*command, *selected], cwd=REPOSITORY, env=variables, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT
        ) as child:
            assert child.stdout
            for line in child.stdout:
                say(line.decode(errors="replace").rstrip())
        return child.returncode
