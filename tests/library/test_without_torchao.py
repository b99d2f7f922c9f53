"""torchao is an extra. Without it, its files still open, and its methods say how to get it."""

import sys

import pytest
import torch
from toy import FORMATS, error

from quant_core import QUANT_METHODS
from quant_core.checkpoints.opening import open_checkpoint
from quant_core.kernels import choice, describe_kernel, linear
from quant_core.planning.guidance import guidance
from quant_core.support.libraries import install_advice
from quant_core.tensor import unwrap

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def without_torchao(monkeypatch):
    for name in {"torchao", *(name for name in sys.modules if name.startswith("torchao."))}:
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.parametrize("folder", [path for path in FORMATS if "torchao" in path.name], ids=lambda path: path.name)
def test_its_files_open_and_run_without_a_warning(folder, caplog):
    weight = open_checkpoint(folder).tensors["blocks.0.mlp.fc.weight"]
    x = torch.randn(5, weight.shape[1])
    assert error(linear(x, weight), x @ weight.dequantize().float().t()) < 0.005
    assert not caplog.text and not choice.SET_ASIDE
    assert "torchao package" in describe_kernel(unwrap(weight), CPU, x.dtype)


@pytest.mark.parametrize("method", [name for name in QUANT_METHODS if name.startswith("torchao")])
def test_its_methods_stay_listed_and_name_the_command(method):
    said = guidance(method, CPU)
    assert said.state == "unavailable" and f'"{sys.executable}" -m pip install --upgrade torchao' in said.advice


@pytest.mark.parametrize(("release", "is_too_old"), [("2.9.1+cu130", True), ("2.14.1+cu130", False)])
def test_the_command_comes_with_a_warning_where_it_would_break_transformers(release, is_too_old, monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(release))
    assert ("transformers" in install_advice("torchao")) == is_too_old
    assert "transformers" not in install_advice("bitsandbytes")
