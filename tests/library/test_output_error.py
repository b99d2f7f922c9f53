"""The error in the layers' outputs that `quant-core quantize` gives with a calibration."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from toy import error

from quant_core import calibrate, save_calibration
from quant_core.calibration.file import write_calibration
from quant_core.cli import main


@pytest.fixture
def save():
    return save_calibration


@pytest.fixture
def inputs(save, tmp_path, monkeypatch):
    """Each layer's inputs, which are correlated. The model and its calibration are saved."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(256, 256, bias=False)) for _ in range(2)))
    x = torch.randn(2000, 256) * torch.logspace(0, -2, 256) @ torch.linalg.qr(torch.randn(256, 256))[0]
    save(calibrate(model, [x]), "calibration.safetensors")
    save_file(model.state_dict(), "model.safetensors")
    return {"0.0": x, "1.0": model[0](x).detach()}


def quantize(capsys, name, flags):
    capsys.readouterr()
    command = f"quantize model.safetensors {name}.safetensors --calibration calibration.safetensors {flags}"
    assert main(command.split()) == 0
    return capsys.readouterr().out


# To hide the prompts, a file for sharing holds only an approximation of each Hessian.
@pytest.mark.parametrize(("save", "tolerance"), [(write_calibration, 0.02), (save_calibration, 0.05)])
def test_it_is_the_real_error_and_ranks_files_that_weight_error_does_not(inputs, save, tolerance, capsys):
    source, reports, real = load_file("model.safetensors"), {}, {}
    for name, method in (("better", "w5a8 --option float_activations=true"), ("worse", "torchao_fp8_w8a16")):
        reports[name] = json.loads(quantize(capsys, name, f"--json --method {method}"))
        assert main(f"dequantize {name}.safetensors {name}-float.safetensors --dtype float32".split()) == 0
        weights = load_file(f"{name}-float.safetensors")
        for layer in reports[name]["layers"]:
            x, key = inputs[layer["name"]], f"{layer['name']}.weight"
            assert layer["output_error"] == pytest.approx(
                error(x @ weights[key].t(), x @ source[key].t()), rel=tolerance
            )
        real[name] = error(*(inputs["0.0"] @ w["0.0.weight"].t() @ w["1.0.weight"].t() for w in (weights, source)))
        assert reports[name]["output_error"]["predicted"] == pytest.approx(real[name], rel=0.3)
    better, worse = reports["better"], reports["worse"]
    is_closer = real["better"] < real["worse"]
    assert (better["output_error"]["mean"] < worse["output_error"]["mean"]) == is_closer
    if save is write_calibration:
        assert is_closer and better["mean_error"] > worse["mean_error"]


def test_a_layer_in_float_lowers_it_and_both_errors_are_named(inputs, capsys):
    whole, half = (
        json.loads(quantize(capsys, name, f"--json {flags}"))["output_error"]["mean"]
        for name, flags in (("whole", ""), ("half", "--exclude-modules 1.0"))
    )
    assert half < 0.85 * whole
    text = quantize(capsys, "text", "--layers")
    assert f"Layer output error: {whole:.2%}" in text and text.count("weight error") == 2
