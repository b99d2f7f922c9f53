"""The solver's knowledge of what matters downstream: step weights, the Hessian over outputs, and balanced columns."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from toy import DATA, RUNGS, Toy, error

import quant_core
from quant_core import LADDER, QuantError, QuantizeConfig, calibrate, fit_to_memory, load_calibration, save_calibration
from quant_core.calibration.file import write_calibration
from quant_core.layouts import decode
from quant_core.registry import build_backend
from quant_core.solvers.hessians import Hessian, KroneckerHessian
from quant_core.tensor import true_bytes, unwrap

INT8, W4A8 = "comfy_kitchen_int8_w8a8", RUNGS[4]


def mixing(width, decay=0.8):
    """Makes correlated columns, whose directions fall in power."""
    return torch.linalg.qr(torch.randn(width, width)).Q * torch.arange(1, width + 1)[:, None] ** -decay


def quantized(model, method=W4A8, calibration=None, **options):
    config = QuantizeConfig(method, target_modules=["0"], backend_config_kwargs=options)
    return config.quantize_model(copy.deepcopy(model), calibration=calibration)


def without_outputs(calibration):
    return replace(calibration, layers={name: replace(r, outputs=None) for name, r in calibration.layers.items()})


@pytest.fixture
def funnel():
    """The second layer passes on only 16 combinations of the first one's 256 outputs."""
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 16))
    model[0].weight.data *= torch.logspace(-0.5, 0.5, 256)[torch.randperm(256), None]
    return model, calibrate(model, torch.randn(4, 512, 256))


@pytest.mark.parametrize(
    "method", [W4A8, INT8, "fouroversix_nvfp4", "bitsandbytes_nf4", "compressed_tensors_int4", "torchao_int8_w8a16"]
)
def test_rows_cancel_each_others_errors_where_the_model_passes_them_on(funnel, method):
    (model, calibration), x = funnel, torch.randn(512, 256)
    options = {"float_activations": True} if method == INT8 else {}
    both, one = (quantized(model, method, c, **options) for c in (calibration, without_outputs(calibration)))
    # Two thirds of the rows can correct all of the error of the rows before them, which would leave 58% of it.
    assert error(both(x), model(x)) < 0.8 * error(one(x), model(x))
    assert true_bytes(both[0].weight) == true_bytes(one[0].weight)


def test_outputs_that_count_alike_give_plain_gptq_and_useless_statistics_do_no_harm():
    method, weight, x = build_backend(W4A8, {}).config, torch.randn(96, 256), torch.randn(1024, 256) @ mixing(256)
    weight[5] = 0
    inputs = Hessian((x.T @ x)[None], len(x))
    plain = decode(method.pack_calibrated(weight, torch.float32, inputs)[0])
    for blocks in (torch.eye(48), torch.zeros(48, 48), torch.full((48, 48), torch.nan)):
        hessian = KroneckerHessian(inputs, Hessian(blocks.repeat(2, 1, 1), 1000))
        got = decode(method.pack_calibrated(weight, torch.float32, hessian)[0])
        assert error(x @ got.T, x @ weight.T) == pytest.approx(error(x @ plain.T, x @ weight.T), rel=0.02)
        assert not got[5].any()


def test_the_hessian_over_outputs_is_that_of_the_following_layer(funnel):
    model, calibration = funnel
    expected = (model[1].weight.T @ model[1].weight)[:128, :128]
    got = calibration.layers["0"].outputs.covariance[0]
    assert torch.cosine_similarity(got.flatten(), expected.flatten(), 0) > 0.98


def test_it_counts_in_the_memory_and_needs_enough_tokens(funnel):
    model, whole = funnel
    batches = torch.randn(4, 512, 256)
    small = calibrate(model, batches, memory=whole.nbytes * 2 // 3)
    assert small.nbytes <= whole.nbytes * 2 // 3 and small.layers["0"].outputs
    assert calibrate(model, batches[:, :8]).layers["0"].outputs is None
    assert calibrate(model, batches, add_to=whole).layers["0"].outputs.samples == 2 * 4 * 512


def test_it_is_cached_whole_but_shared_only_where_no_prompt_went_in(funnel, tmp_path):
    _, calibration = funnel
    cached = load_calibration(write_calibration(calibration, tmp_path / "cached.safetensors"))
    assert torch.equal(cached.layers["0"].outputs.covariance, calibration.layers["0"].outputs.covariance)
    assert cached.digest() != without_outputs(calibration).digest()
    assert load_calibration(save_calibration(calibration, tmp_path / "shared.safetensors")).layers["0"].outputs is None


def test_a_saved_calibration_of_format_3_opens_whole():
    calibration = load_calibration(DATA / "calibration_format_3.safetensors")
    public, private = calibration.layers["0"], calibration.layers["1"]
    assert (public.inputs.samples, public.outputs.samples, public.tokens.shape) == (1024, 1024, (16, 64))
    assert (private.inputs.samples, private.outputs, private.tokens) == (1024, None, None)
    # The file was recorded on unit noise, which an identity layer passed on.
    for record in (public, private):
        assert record.inputs.covariance[0].diagonal().mean() / 1024 == pytest.approx(1, abs=0.1)


def test_a_step_counts_by_its_noise_level_within_limits():
    model, batches = nn.Sequential(nn.Linear(64, 64)), [torch.eye(64)[[index]].repeat(8, 1) for index in range(5)]
    calibration = calibrate(model, batches, probes=0, noise_levels=[float("inf"), 60, 15, 0.6, 0])
    power = calibration.layers["0"].inputs.covariance[0].diagonal()[:5]
    assert (power / power[0]).tolist() == pytest.approx([1, 1, 0.5, 0.1, 300**-0.5])
    for levels in ([1], [1, 1, 1, 1, -1], [1, 1, 1, 1, float("nan")]):
        with pytest.raises(QuantError, match="noise"):
            calibrate(model, batches, noise_levels=levels)


@pytest.fixture
def uneven():
    """Half of the first layer's inputs are 40 times as large, and its weights for them are as much smaller."""
    sizes = torch.tensor([1.0, 40.0]).repeat(128)
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
    model[0].weight.data /= sizes
    return model, torch.randn(5, 512, 256) * sizes


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize(("method", "usual_error"), [(INT8, 0.014), (W4A8, 0.08), (RUNGS[6], 0.026)])
def test_balanced_columns_give_an_uneven_layer_the_error_of_an_even_one(uneven, method, usual_error, calibrated):
    model, (x, *batches) = uneven
    calibration = calibrate(model, batches, probes=0) if calibrated else None
    plain, balanced = (quantized(model, method, calibration, balance_columns=on)[0] for on in (False, True))
    assert error(balanced(x), model[0](x)) < usual_error < error(plain(x), model[0](x)) / 5
    assert error(balanced(x), nn.functional.linear(x, decode(unwrap(balanced.weight)), balanced.bias)) < 0.012
    assert true_bytes(balanced.weight) == true_bytes(plain.weight) + 2 * 256
    assert true_bytes(balanced.weight) == build_backend(method, {"balance_columns": True}).config.weight_bytes(256, 256)


@pytest.mark.parametrize("method", [INT8, W4A8])
def test_a_balanced_model_needs_no_float_layer_and_reopens_bit_for_bit(uneven, method, tmp_path):
    model, batches = uneven
    result = QuantizeConfig(method, backend_config_kwargs={"balance_columns": True}).quantize_model(
        copy.deepcopy(model)
    )
    assert isinstance(result[0], quant_core.QuantLinear)
    quant_core.save_quantized(result, tmp_path / "a.safetensors")
    reopened = quant_core.load_prequantized(copy.deepcopy(model), tmp_path / "a.safetensors")
    assert torch.equal(reopened(batches[0]), result(batches[0]))


def test_columns_of_zeros_stay_zero_and_half_precision_stays_finite():
    model = nn.Sequential(nn.Linear(256, 64, bias=False))
    model[0].weight.data[:, :64] = 0
    model[0].weight.data[:, 64] *= 1e4
    layer = quantized(model.half(), INT8, balance_columns=True)[0]
    x = torch.randn(8, 256).half()
    assert error(layer(x), model[0](x)) < 0.02
    model[0].weight.data.zero_()
    assert not quantized(model, W4A8, balance_columns=True)(x).any()


def test_a_plan_balances_only_the_uneven_layer_and_only_if_allowed(uneven):
    model, (x, *batches) = uneven
    calibration = calibrate(model, batches)
    plain, balanced = (fit_to_memory(calibration, 80_000, formats=LADDER, balance_columns=on) for on in (False, True))
    assert [choice.rule.is_balanced for choice in balanced.choices.values()] == [True, False]
    assert not any(choice.rule.is_balanced for choice in plain.choices.values())
    results = [fit.config().quantize_model(copy.deepcopy(model), calibration=calibration) for fit in (plain, balanced)]
    assert error(results[1](x), model(x)) < 0.3 * error(results[0](x), model(x))
    assert sum(map(true_bytes, results[1].parameters())) == balanced.size <= 80_000


def test_a_plan_for_even_layers_stays_in_formats_that_comfyui_opens():
    calibration = calibrate(Toy(), torch.randn(4, 256, 256))
    fit = fit_to_memory(calibration, calibration.size // 4, formats=LADDER, balance_columns=True)
    assert not any(choice.rule.is_balanced for choice in fit.choices.values())


@pytest.mark.parametrize("spread", [0.1, 1, 10])
def test_sensitivity_counts_the_error_that_all_tokens_share(spread):
    """The model averages its tokens, so an error that they have in common arrives whole and the rest cancels."""

    class Pooling(nn.Sequential):
        def forward(self, x):
            return self[0](x).mean(1)

    model, x = Pooling(nn.Linear(128, 128, bias=False)), torch.randn(32, 1, 128) + spread * torch.randn(32, 64, 128)
    record = calibrate(model, [x] * 4).layers["0"]
    noisy = copy.deepcopy(model)
    noisy[0].weight.data += 0.1 * noisy[0].weight.std().item() * torch.randn(128, 128)
    # The estimate counts the spread of the tokens once more, which is at most as large as the true value.
    assert 0.8 < record.sensitivity / record.probes * 0.1**2 / error(noisy(x), model(x)) ** 2 < 2
