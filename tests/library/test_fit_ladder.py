"""Fit to Memory over the ladder: what it predicts against what is then measured, on inputs that it did not see."""

import copy
import math

import pytest
import torch
from torch import nn
from toy import RUNGS, error

import quant_core
from quant_core import LADDER, QuantError, QuantizeConfig, calibrate, fit_to_memory, load_calibration, save_calibration
from quant_core.calibration.trials import rounding_noise
from quant_core.layouts import decode
from quant_core.layouts.rotation import rotate
from quant_core.planning import Rule
from quant_core.support.devices import CPU
from quant_core.tensor import true_bytes

INT8 = "comfy_kitchen_int8_w8a8"


class Parallel(nn.Module):
    def __init__(self, gains=(0.03, 1.0, 0.1, 0.3)):
        super().__init__()
        self.gains, self.blocks = gains, nn.ModuleList(nn.Linear(256, 256, bias=False) for _ in gains)

    def forward(self, x):
        return sum(gain * block(x) for gain, block in zip(self.gains, self.blocks, strict=True))


def batches(count=4):
    return [torch.randn(512, 256) for _ in range(count)]


def budget(model, bits):
    return int(bits / 8 * sum(parameter.numel() for parameter in model.parameters()))


def predicted(fit):
    return -10 * math.log10(sum(choice.effect for choice in fit.choices.values()))


def measured(model, fit, calibration, *inputs):
    packed = fit.config().quantize_model(copy.deepcopy(model), calibration=calibration)
    assert sum(map(true_bytes, packed.state_dict().values())) == fit.size
    return -20 * math.log10(error(packed(*inputs), model(*inputs)))


def test_the_rungs_follow_the_layers_effect_and_beat_one_rung_everywhere():
    model, x = Parallel(), torch.randn(512, 256)
    calibration = calibrate(model, batches())
    even = fit_to_memory(calibration, budget(model, 4.7), formats=[Rule(RUNGS[4])])
    fit = fit_to_memory(calibration, even.size, formats=LADDER)
    sizes = [choice.size for choice in fit.choices.values()]
    assert fit.size <= even.size and sizes[0] <= sizes[2] < sizes[3] <= sizes[1]
    assert measured(model, fit, calibration, x) > measured(model, even, calibration, x) + 3


@pytest.mark.parametrize(
    ("method", "options", "bits"),
    [
        ("comfy_kitchen_int4_w4a4", {}, 4.2),
        (INT8, {}, 8.2),
        (INT8, {"float_activations": True}, 8.2),
        *((name, {}, bits + 0.7) for bits, name in RUNGS.items()),
    ],
)
def test_the_prediction_counts_the_rounding_of_activations(method, options, bits):
    model = Parallel()
    calibration = calibrate(model, batches())
    fit = fit_to_memory(calibration, budget(model, bits), formats=[Rule(method, options)])
    assert predicted(fit) == pytest.approx(measured(model, fit, calibration, torch.randn(512, 256)), abs=1)


def test_a_layer_that_rotation_harms_gets_no_rotation():
    """Its inputs are such that the rotation gathers most of a token's power in one value."""

    class TwoInputs(Parallel):
        def forward(self, x):
            loud = x.clone()
            loud[:, 0] *= 300
            return self.blocks[0](x) + self.blocks[1](rotate(loud, 256))

    model = TwoInputs((1, 1))
    model.blocks[1].weight.data = rotate(model.blocks[1].weight.data * (torch.arange(256) > 0), 256)
    calibration, x = calibrate(model, batches()), torch.randn(512, 256)
    rotated = fit_to_memory(calibration, budget(model, 8.2), formats=[Rule(INT8)])
    fit = fit_to_memory(calibration, budget(model, 8.2), formats=LADDER)
    assert fit.choices["blocks.1"].rule.options == {"convrot": False}
    assert measured(model, fit, calibration, x) > measured(model, rotated, calibration, x) + 6


def test_a_layer_that_sees_one_token_keeps_float_activations():
    class Modulated(Parallel):
        def forward(self, x, vector):
            return self.blocks[0](x) * (1 + self.blocks[1](vector)[:, None])

    model = Modulated((1, 1))
    calibration = calibrate(model, [(torch.randn(2, 200, 256), torch.randn(2, 256)) for _ in range(4)])
    for bits in (5, 8.2):
        wide, narrow = fit_to_memory(calibration, budget(model, bits), formats=LADDER[::-1]).choices.values()
        assert "float_activations" not in wide.rule.options and narrow.rule.options == {"float_activations": True}


@pytest.mark.parametrize("method", [RUNGS[4], "fouroversix_nvfp4", "bitsandbytes_nf4"])
def test_a_calibration_of_a_four_bit_model_rounds_but_does_not_plan(method, tmp_path):
    model = Parallel()
    save_calibration(calibrate(QuantizeConfig(method).quantize_model(copy.deepcopy(model)), batches()), tmp_path / "c")
    calibration = load_calibration(tmp_path / "c")
    with pytest.raises(QuantError, match=r"8 bits.*int8"):
        fit_to_memory(calibration, budget(model, 5), formats=LADDER)
    QuantizeConfig(RUNGS[4]).quantize_model(model, calibration=calibration)


@pytest.mark.parametrize("bits", [4.7, 8.2])
def test_an_int8_copy_predicts_for_its_float_source(bits):
    model = Parallel()
    calibration = calibrate(QuantizeConfig(INT8).quantize_model(copy.deepcopy(model)), batches())
    fit = fit_to_memory(calibration, budget(model, bits), formats=LADDER)
    assert predicted(fit) == pytest.approx(measured(model, fit, calibration, torch.randn(512, 256)), abs=1.5)


def test_a_saved_calibration_plans_as_well(tmp_path):
    model = Parallel()
    calibration = calibrate(model, batches())
    save_calibration(calibration, tmp_path / "c")
    x, both = torch.randn(512, 256), (calibration, load_calibration(tmp_path / "c"))
    whole, saved = (measured(model, fit_to_memory(c, budget(model, 6), formats=LADDER), c, x) for c in both)
    assert saved > whole - 0.5


@pytest.mark.parametrize("rule", quant_core.LADDER, ids=lambda rule: f"{rule.method} {rule.options}")
def test_the_estimate_of_a_format_is_close_to_what_gptq_leaves_on_new_inputs(rule):
    mixing = torch.randn(512, 512) / torch.arange(1, 513)[:, None] ** 0.7
    model, method = nn.Sequential(nn.Linear(512, 64)), rule.backend().config
    calibration = quant_core.calibrate(model, [torch.randn(8192, 512) @ mixing], probes=0)
    weight, x = model[0].weight.detach(), torch.randn(2048, 512) @ mixing
    change = decode(method.pack_calibrated(weight, torch.float32, calibration.layers["0"].inputs)[0]) - weight
    measured = (x @ change.t()).square().sum() / x.square().mean(1).sum() / weight.square().sum()
    assert 0.5 < rounding_noise(calibration, "0", method, CPU, True) / measured < 2


@pytest.mark.parametrize(("count", "huge"), [(8192, 100), (768, 1)], ids=["a few huge tokens", "few tokens"])
def test_the_estimate_is_that_of_a_new_and_typical_token(count, huge):
    """Like the end of a text in T5, every 32nd token has a massive activation that the layer's others lack."""
    mixing = torch.randn(512, 512) / torch.arange(1, 513)[:, None] ** 0.7
    seen = torch.randn(count, 512) @ mixing
    seen[::32, :64] += (huge - 1) * torch.randn(64)
    model, method = nn.Sequential(nn.Linear(512, 64)), Rule(RUNGS[4]).backend().config
    calibration = calibrate(model, [seen], probes=0)
    weight, x = model[0].weight.detach(), torch.randn(2048, 512) @ mixing
    change = decode(method.pack_calibrated(weight, torch.float32, calibration.layers["0"].inputs)[0]) - weight
    measured = (x @ change.t()).square().sum() / x.square().mean(1).sum() / weight.square().sum()
    assert rounding_noise(calibration, "0", method, CPU, True) == pytest.approx(measured.item(), rel=0.3)


@pytest.mark.parametrize("fault", ["never runs", "gets zeros", "gets one input"])
def test_a_layer_without_statistics_gets_no_three_bits_and_the_smallest_size_counts_that(fault):
    class Partly(Parallel):
        def forward(self, x):
            if fault == "never runs":
                return self.blocks[0](x)
            return self.blocks[0](x) + self.blocks[1](torch.full_like(x, 0 if fault == "gets zeros" else 1e-3))

    model = Partly((1, 1))
    calibration = calibrate(model, batches())
    three, four = (Rule(RUNGS[bits]).backend().config.weight_bytes(256, 256) for bits in (3, 4))
    fit = fit_to_memory(calibration, three + four, formats=LADDER)
    assert [choice.rule.method for choice in fit.choices.values()] == [RUNGS[3], RUNGS[4]]
    with pytest.raises(QuantError, match="smallest"):
        fit_to_memory(calibration, three + four - 1, formats=LADDER)
