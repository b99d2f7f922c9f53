"""What is particular to `low_rank`. The contract test covers what it shares with the other methods."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from toy import LOW_RANK, error, quantized_layer, suited_to

from quant_core import QuantError, QuantizeConfig, calibrate, iter_dequantized, load_prequantized
from quant_core.calibration.file import write_calibration
from quant_core.cli import main
from quant_core.solvers.hessians import Hessian


def config(rank=64):
    return QuantizeConfig(LOW_RANK, backend_config_kwargs={"rank": rank})


def model_of(*widths):
    return nn.Sequential(*(nn.Sequential(nn.Linear(256, width, bias=False)) for width in widths))


@pytest.mark.parametrize("rank", [8, 24])
def test_it_keeps_the_inputs_principal_components(rank):
    model, x = model_of(96), torch.randn(2000, 256) * 0.7 ** torch.arange(256) @ torch.randn(256, 256)
    directions = torch.linalg.svd(x.double(), full_matrices=False).Vh[:rank].float()
    wanted = x @ directions.T @ directions @ model[0][0].weight.T
    config(rank).quantize_model(model, calibration=calibrate(model, [x]))
    assert error(model(x), wanted) < 2e-3 and model.state_dict()["0.0.weight"].nbytes == 2 * rank * (256 + 96)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (None, "calibration"),
        (Hessian(torch.eye(256)[None], 4096), "drop 87%"),
        (Hessian(suited_to(LOW_RANK, torch.eye(256))[None], 48), " 48"),
        (Hessian(torch.eye(128).repeat(2, 1, 1), 4096), "memory"),
        (Hessian(torch.full((1, 256, 256), torch.nan), 4096), "finite"),
    ],
)
def test_a_layer_that_it_would_ruin_is_refused_before_any_layer_is_changed(inputs, cause):
    model = model_of(256, 96)
    calibration = calibrate(model, [suited_to(LOW_RANK, torch.randn(300, 256))])
    layers = {**calibration.layers, "1.0": replace(calibration.layers["1.0"], inputs=inputs)}
    with pytest.raises(QuantError, match=f"1.0: .*{cause}"):
        config().quantize_model(model, calibration=replace(calibration, layers=layers))
    assert [type(block[0]) for block in model] == [nn.Linear] * 2


def test_it_needs_a_calibration_and_a_sound_rank():
    assert config().backend.capabilities()["requires_calibration"]
    with pytest.raises(QuantError, match="calibration"):
        config().quantize_model(model_of(96))
    for rank in (0, -1, 513, 6.5, True):
        with pytest.raises(QuantError, match="rank"):
            config(rank)


def test_the_command_writes_what_the_library_makes(tmp_path, capsys):
    model, x = model_of(256), suited_to(LOW_RANK, torch.randn(300, 256))
    source, target, statistics = (tmp_path / f"{name}.safetensors" for name in ("in", "out", "calibration"))
    save_file(model.state_dict(), source)
    calibration = calibrate(model, [x])
    write_calibration(calibration, statistics)
    command = ["quantize", str(source), str(target), "--method", LOW_RANK, "--option", "rank=48"]
    assert main(command) == 1 and "calibration" in capsys.readouterr().err and not target.exists()
    assert main([*command, "--calibration", str(statistics)]) == 0
    config(48).quantize_model(model, calibration=calibration)
    assert error(dict(iter_dequantized(target))["0.0.weight"], model[0][0].weight.dequantize()) < 1e-3


@pytest.fixture
def saved(tmp_path):
    tensors, metadata = config().flatten_state_dict(
        quantized_layer(LOW_RANK, nn.Linear(256, 96)).state_dict(prefix="0.")
    )
    save_file(tensors, tmp_path / "saved.safetensors", metadata)
    return tmp_path / "saved.safetensors"


def test_a_file_holds_the_two_factors(saved):
    tensors, loaded = load_file(saved), load_prequantized(nn.Sequential(nn.Linear(256, 96)), saved)
    up, down = tensors["0.weight_codes"], tensors["0.weight_part_down"]
    assert (up.shape, down.shape, up.dtype, down.dtype) == ((96, 64), (64, 256), torch.float16, torch.float16)
    assert json.loads(bytes(tensors["0.weight_layout"].tolist()))["layout"] == "low_rank"
    assert torch.equal(loaded[0].weight.dequantize(), up.float() @ down.float())


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("codes", lambda up: up * torch.nan),
        ("codes", lambda up: up.to(torch.int16)),
        ("codes", lambda up: up[:50]),
        ("part_down", lambda down: down[:32]),
        ("part_down", lambda down: down.T),
        ("part_down", lambda down: down / 0),
    ],
)
def test_damaged_factors_are_refused(saved, key, damage):
    tensors = load_file(saved)
    with safe_open(saved, "pt") as file:
        metadata = file.metadata()
    tensors[f"0.weight_{key}"] = damage(tensors[f"0.weight_{key}"]).contiguous()
    save_file(tensors, saved.with_name("damaged.safetensors"), metadata)
    with pytest.raises(QuantError, match="cannot be read"):
        load_prequantized(nn.Sequential(nn.Linear(256, 96)), saved.with_name("damaged.safetensors"))
