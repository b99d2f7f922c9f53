"""Run `tests/card` on pretend cards, and on the real one if there is one."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from devtools import REPOSITORY

can_pretend = sys.platform == "linux" and torch.version.cuda and shutil.which("cc") and not torch.cuda.is_available()
needs = pytest.mark.skipif(
    not can_pretend, reason="needs Linux, a C compiler, and a CUDA build of torch without a card"
)
PRETENDED = [
    pytest.param(card, marks=needs)
    for card in ("7.5 compiled", "7.5 dynamic", "8.6", "8.6 dynamic compiled", "12.0 dynamic compiled")
]
REAL = [pytest.param(card, marks=pytest.mark.gpu) for card in ("real", "real dynamic")]


@pytest.mark.parametrize("card", PRETENDED + REAL)
def test_the_nodes_on_a_card(card, tmp_path):
    variables = os.environ | {"QUANT_CORE_CARD": card}
    if not card.startswith("real"):
        library = tmp_path / "libcuda.so.1"  # A backward pass asks the driver itself.
        subprocess.run(
            [
                "cc",
                "-shared",
                "-fPIC",
                "-Wl,-soname,libcuda.so.1",
                "-o",
                library,
                REPOSITORY / "tests/support/pretend_card/driver.c",
            ],
            check=True,
        )
        variables["LD_PRELOAD"] = str(library)
    command = [sys.executable, "-m", "pytest", "tests/card", "-q", "--tb=short", f"--basetemp={tmp_path / 'run'}"]
    result = subprocess.run(command, cwd=REPOSITORY, env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
