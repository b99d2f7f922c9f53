"""Gathering, checking and saving a calibration."""

import copy
import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from toy import Toy, error

from quant_core import QuantError, QuantizeConfig, calibrate, load_calibration, save_calibration
from quant_core.calibration.file import HEADER, write_calibration
from quant_core.support.cancel import cancellable

MIXING = torch.randn(256, 256, generator=torch.Generator().manual_seed(1)) / torch.arange(1, 257)[:, None]


def batches(count=4):
    return [torch.randn(2, 128, 256) @ MIXING for _ in range(count)]


def quantized(model, calibration, method="fouroversix_nvfp4"):
    return QuantizeConfig(method).quantize_model(copy.deepcopy(model), calibration=calibration)


def is_untouched(model):
    return not any(m._forward_pre_hooks or m._forward_hooks or "forward" in vars(m) for m in model.modules())


def test_the_statistics_are_those_of_the_inputs_and_calls_add_up():
    model, data = Toy(), batches()
    first = calibrate(model, data[:1])
    held = first.layers["blocks.0.up"].inputs.covariance.clone()
    inputs = calibrate(model, data[1:], add_to=first).layers["blocks.0.up"].inputs
    x = model.blocks[0].norm(torch.cat(data)).flatten(0, 1).double()
    assert inputs.samples == len(x) and error(inputs.covariance[0], x.t() @ x) < 1e-5
    assert torch.equal(first.layers["blocks.0.up"].inputs.covariance, held)
    assert is_untouched(model) and all(parameter.grad is None for parameter in model.parameters())


def test_the_statistics_keep_to_their_memory():
    model, data = Toy(), batches(1)
    whole, small = calibrate(model, data), calibrate(model, data, memory=500_000, probes=0)
    with_outputs = calibrate(model, data, memory=500_000)  # The Hessians over the outputs share that memory.
    assert max(small.nbytes, with_outputs.nbytes) <= 500_000 < whole.nbytes
    blocks, full = (c.layers["blocks.1.down"].inputs.covariance for c in (small, whole))
    assert blocks.shape == (3, 128, 128) and error(blocks[1], full[0, 128:256, 128:256]) < 1e-6
    with pytest.raises(QuantError, match="at least"):
        calibrate(model, data, memory=1000)


def test_calibration_helps_and_gives_the_same_bytes_from_a_file(tmp_path):
    model, data, (new,) = Toy(), batches(), batches(1)
    calibration = calibrate(model, data)
    result = quantized(model, calibration)
    assert error(result(new), model(new)) < 0.5 * error(quantized(model, None)(new), model(new))
    path = save_calibration(calibration, tmp_path / "a.safetensors")
    assert path.read_bytes() == save_calibration(calibrate(model, data), tmp_path / "b.safetensors").read_bytes()
    cached = load_calibration(write_calibration(calibration, tmp_path / "c.safetensors"))
    assert torch.equal(quantized(model, cached)(new), result(new))
    with pytest.raises(QuantError, match="already exists"):
        save_calibration(calibration, path)


class InPlaceBlock(nn.Module):
    """Written as ComfyUI writes its models: plain autograd cannot pass through it."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x, gain):
        x += self.down(nn.functional.gelu(self.up(self.norm(x)))) * gain
        return x


class InPlace(nn.Module):
    gains = (3.0, 0.1, 1.0)

    def __init__(self):
        super().__init__()
        self.blocks, self.spare = nn.ModuleList(InPlaceBlock() for _ in range(3)), nn.Linear(32, 32)

    def forward(self, x):
        x = x.clone()
        for block, gain in zip(self.blocks, self.gains, strict=True):
            x = block(x, gain=gain)
        return x


def test_sensitivity_predicts_the_effect_of_real_noise():
    with torch.inference_mode():
        model, x = InPlace(), torch.randn(512, 32)
        calibration, expected = calibrate(model, [x] * 4), model(x)
        assert len(calibration.warnings) == 1 and "spare" in calibration.warnings[0] and is_untouched(model)
        assert calibration.layers["spare"].probes == 0
        for name, record in list(calibration.layers.items())[:-1]:
            weight, effects = model.get_submodule(name).weight, []
            original = weight.clone()
            for _ in range(20):
                weight.copy_(
                    original + 0.01 * original.square().mean(1, keepdim=True).sqrt() * torch.randn_like(weight)
                )
                effects.append((error(model(x), expected) / 0.01) ** 2)
            weight.copy_(original)
            assert record.sensitivity / record.probes == pytest.approx(sum(effects) / 20, rel=0.15)


@pytest.mark.parametrize(("depth", "tolerance"), [(1, 0.2), (3, 0.5), (20, 1.0)])
def test_without_a_gradient_noise_gives_about_what_the_gradient_would(depth, tolerance):
    model, x = InPlace(), torch.randn(512, 32)
    model.blocks = nn.ModuleList(InPlaceBlock() for _ in range(depth))
    model.gains = [2 * 0.85**index for index in range(depth)]
    wanted, calls = calibrate(model, [x] * 4), []
    model.blocks[-1].register_forward_hook(lambda module, args, output: calls.append(1) or output.detach())
    got = calibrate(model, [x] * 4)
    assert "noise" in got.warnings[0] and len(calls) <= 5 + 2 * (3 + min(depth, 12))
    for name, record in list(wanted.layers.items())[:-1]:
        ratio = (got.layers[name].sensitivity / got.layers[name].probes) / (record.sensitivity / record.probes)
        assert 1 / (1 + tolerance) < ratio < 1 + tolerance, name


def test_a_model_that_cannot_be_measured_is_still_calibrated():
    model = Toy()
    model.blocks.register_forward_hook(lambda module, args, output: output.detach() * 0)
    calibration = calibrate(model, batches(1))
    assert "measured" in calibration.warnings[1]
    assert [(record.inputs is not None, record.probes) for record in calibration.layers.values()] == [(True, 0)] * 4


def test_layers_that_are_not_calibrated_are_reported(caplog):
    model = InPlace()
    calibration = calibrate(model, [torch.randn(64, 32)])
    quantized(model, calibration)
    (message,) = caplog.messages
    assert "spare" in message and "no input" in message
    quantized(model, calibration, "comfy_kitchen_fp8_w8a8")
    assert "no calibration" in caplog.text


def test_a_calibration_of_another_model_is_refused_before_any_change():
    model = Toy()
    for other, cause in ((Toy(), "other weights"), (nn.Sequential(nn.Linear(256, 8)), "no layer")):
        calibration = calibrate(other, batches(1))
        with pytest.raises(QuantError, match=f"another model.*{cause}"):
            QuantizeConfig("fouroversix_nvfp4").quantize_model(model, calibration=calibration)
        with pytest.raises(QuantError, match="another model"):
            calibrate(model, batches(1), add_to=calibration)
    assert type(model.blocks[0].up) is nn.Linear


def test_a_fine_tune_under_a_prefix_is_the_same_model():
    model = Toy()
    calibration, weight = calibrate(model, batches(1)), model.blocks[1].up.weight
    name = "model.diffusion_model.blocks.1.up"
    found = calibration.match({name: weight + 0.2 * weight.std() * torch.randn_like(weight)})
    assert found == {name: calibration.layers["blocks.1.up"]}


@pytest.mark.parametrize(
    ("data", "message"),
    [([], "at least one"), ([torch.full((2, 256), torch.inf)], "blocks.0.up .*NaN")],
)
def test_bad_batches(data, message):
    model = Toy()
    with pytest.raises(QuantError, match=message):
        calibrate(model, data)
    assert is_untouched(model)


@pytest.mark.parametrize("checks", [2, 9, 20])
def test_cancel_leaves_no_hook(checks):
    model, left = InPlace(), iter(range(checks))

    def check():
        if next(left, None) is None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), cancellable(check):
        calibrate(model, [torch.randn(8, 32)])
    assert is_untouched(model) and torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, header: header.update(format_version=4), "Update"),
        (lambda tensors, header: header["layers"][0].update(sensitivity=-1), "damaged"),
        (lambda tensors, header: header["layers"][0]["layer"].update(shape=[4, 4]), "damaged"),
        (lambda tensors, header: tensors.pop("blocks.0.up.factors"), "damaged"),
        (lambda tensors, header: tensors.update({"blocks.0.up.factors": torch.ones(1, 0, 256)}), "damaged"),
        (lambda tensors, header: header.clear(), "not a calibration"),
    ],
)
def test_a_damaged_file(damage, message, tmp_path):
    path = save_calibration(calibrate(Toy(), batches()), tmp_path / "good.safetensors")
    with safe_open(path, "pt") as file:
        tensors, header = load_file(path), json.loads(file.metadata()[HEADER])
    damage(tensors, header)
    save_file(tensors, tmp_path / "bad.safetensors", {HEADER: json.dumps(header)} if header else None)
    with pytest.raises(QuantError, match=message):
        load_calibration(tmp_path / "bad.safetensors")
