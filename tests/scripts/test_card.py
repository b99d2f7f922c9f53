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
BASICS = "test_quantize_offload or test_calibrate_fit or test_what_is_called_fast or torchs_integer"
PRETENDED = [
    pytest.param("8.6 dynamic compiled", "", marks=needs),
    pytest.param("7.5", BASICS, marks=needs, id="7.5-basics"),
    pytest.param("12.0 dynamic compiled", BASICS, marks=needs, id="12.0 dynamic compiled-basics"),
    *(
        pytest.param(card, "", marks=[needs, pytest.mark.slow])
        for card in ("7.5 compiled", "7.5 dynamic", "8.6", "12.0 dynamic compiled")
    ),
]
REAL = [pytest.param(card, "", marks=pytest.mark.gpu) for card in ("real", "real dynamic")]


@pytest.mark.parametrize(("card", "selection"), PRETENDED + REAL)
def test_the_nodes_on_a_card(card, selection, tmp_path):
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
    command += ["-k", selection]
    result = subprocess.run(command, cwd=REPOSITORY, env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
