"""The 3 to 6 bit methods. comfy-kitchen is the oracle: its stored output, and itself where it is new enough."""

import json

import comfy_kitchen.tensor as ck
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from toy import DATA, RUNGS, error, quantized_layer

from quant_core import QuantizeConfig, calibrate, iter_dequantized
from quant_core.checkpoints import state
from quant_core.cli import main
from quant_core.dialects.adoption import adopt
from quant_core.kernels import choice, decoded, hardware, integer
from quant_core.kernels import comfy_kitchen as kitchen
from quant_core.layouts import decode, narrow_int8
from quant_core.tensor import unwrap

MARKERS = {3: "w3a8_int8", 4: "asym_w4a8_int8", 5: "w5a8_int8", 6: "w6a8_int8"}
each_width = pytest.mark.parametrize("bits", RUNGS, ids=lambda bits: f"w{bits}a8")


def needs_kitchen(bits):
    if not hardware.kitchen_has(bits):
        pytest.skip("this comfy-kitchen lacks the width; `dev.py drift` runs it")


def packed(bits, weight, **options):
    return QuantizeConfig(RUNGS[bits], backend_config_kwargs=options).backend.config.pack(weight, torch.float32)


def correlated(tokens, width=512):
    generator = torch.Generator().manual_seed(1)
    mixing = torch.randn(width, width, generator=generator) * torch.arange(1, width + 1)[:, None] ** -0.7
    return torch.randn(tokens, width) @ mixing


def calibrated_layer(bits, layer):
    model = nn.Sequential(layer)
    calibration = calibrate(model, [correlated(2048, layer.in_features)], probes=0)
    return QuantizeConfig(RUNGS[bits]).quantize_model(model, calibration=calibration)[0]


@each_width
def test_the_librarys_stored_layer_decodes_alike_and_ours_has_its_form_and_no_more_error(bits):
    expected, key = load_file(DATA / "ladder" / "expected.safetensors"), f"w{bits}.weight"
    assert error(dict(iter_dequantized(DATA / "ladder" / "model.safetensors"))[key], expected[key]) < 1e-6
    source = expected["source"].float()
    layer = nn.Linear(512, 16, bias=False)
    layer.weight.data = source
    weight = quantized_layer(RUNGS[bits], layer).weight
    assert error(weight.dequantize(), source) <= error(expected[key], source)

    ours, theirs = state.flatten({key: weight})[0], load_file(DATA / "ladder" / "model.safetensors")
    assert json.loads(bytes(ours.pop(f"w{bits}.comfy_quant").tolist()))["format"] == MARKERS[bits]
    forms = {name: (part.dtype, part.shape) for name, part in theirs.items() if name.startswith(key)}
    assert {name: (part.dtype, part.shape) for name, part in ours.items()} == forms


@each_width
@pytest.mark.parametrize("width", [512, 192])
@pytest.mark.parametrize("with_calibration", [False, True])
def test_the_library_decodes_and_multiplies_our_codes_alike(bits, width, with_calibration):
    needs_kitchen(bits)
    source, x = nn.Linear(width, 40, bias=False), torch.randn(9, width)
    layer = calibrated_layer(bits, source) if with_calibration else quantized_layer(RUNGS[bits], source)
    stored = state.flatten({"weight": layer.weight})[0]
    parts = [stored[name] for name in ("weight", "weight_s_rel", "weight_s_channel")] + [stored.get("weight_codebook")]
    rotation = json.loads(bytes(stored["comfy_quant"].tolist()))["convrot_groupsize"]
    theirs = ck.dequantize_w4a8_int8_weight(*parts, convrot_groupsize=rotation, output_dtype=torch.float32)
    assert error(layer.weight.dequantize(), theirs) < 1e-6
    assert error(layer(x), x @ theirs.t()) < 0.02


DISTRIBUTIONS = {
    "normal": lambda shape: torch.randn(shape),
    "heavy": lambda shape: torch.distributions.StudentT(3).sample(shape),
    "uniform": lambda shape: torch.rand(shape) - 0.5,
    "offset": lambda shape: torch.randn(shape) + 3,
    "sparse": lambda shape: torch.randn(shape) * (torch.rand(shape) < 0.01),
    "uneven rows": lambda shape: torch.randn(shape) * torch.logspace(-4, 1, shape[0])[:, None],
}


@each_width
@pytest.mark.parametrize("kind", DISTRIBUTIONS)
def test_no_more_error_than_the_librarys_quantizer(bits, kind):
    needs_kitchen(bits)
    weight = DISTRIBUTIONS[kind]((128, 1024))
    theirs = ck.QuantizedTensor.from_float(weight, "AsymW4A8Int8Layout", **({} if bits == 4 else {"bits": bits}))
    assert error(decode(packed(bits, weight)), weight) <= error(theirs.dequantize(), weight)
    assert error(decode(unwrap(adopt(theirs))), theirs.dequantize()) < 1e-6


@each_width
def test_rows_of_zeros_do_not_harm_the_others(bits):
    weight = torch.randn(64, 512)
    holed = torch.stack((weight, torch.zeros_like(weight)), 1).flatten(0, 1)
    values = decode(packed(bits, holed))
    assert not values[1::2].any()
    assert error(values[::2], weight) < 1.01 * error(decode(packed(bits, weight)), weight)


@each_width
def test_a_calibration_lowers_the_error_on_other_inputs(bits):
    layer, x = nn.Linear(512, 64, bias=False), correlated(512)
    plain, calibrated = quantized_layer(RUNGS[bits], layer), calibrated_layer(bits, layer)
    errors = [error(x @ candidate.weight.dequantize().t(), layer(x)) for candidate in (plain, calibrated)]
    assert errors[1] < 0.6 * errors[0]


@each_width
@pytest.mark.parametrize("tokens", [1, 70])
def test_each_product_is_right_when_called_directly(bits, tokens, monkeypatch):
    monkeypatch.setattr(narrow_int8, "_CPU_VALUES", 512 * 16)  # Several slabs, the last of them short.
    weight, x, bias = packed(bits, torch.randn(40, 512)), torch.randn(tokens, 512), torch.randn(40)
    expected = x @ decode(weight).t() + bias
    on_cpu = integer._run(integer.integer_product, 8, x, weight, bias)
    assert 1e-3 < error(on_cpu, expected) < 0.015
    assert error(kitchen.expanded_product(x, weight, bias), on_cpu) < 1e-5
    if hardware.kitchen_has(bits):
        assert error(kitchen.narrow_product(x, weight, bias), on_cpu) < 1e-5
    assert error(kitchen.unrounded_product(x, weight, bias), expected) < 2e-4


@pytest.mark.parametrize("method", [*RUNGS.values(), "comfy_kitchen_int8_w8a8", "fouroversix_nvfp4"])
def test_float_activations_last_through_a_file(method):
    layer, x = quantized_layer(method, nn.Linear(256, 48, bias=False), float_activations=True), torch.randn(80, 256)
    assert error(layer(x), x @ layer.weight.dequantize().t()) < 1e-5 and not choice.SET_ASIDE
    tensors = state.flatten({"a.weight": layer.weight})[0]
    assert json.loads(bytes(tensors["a.comfy_quant"].tolist()))["full_precision_matrix_mult"] is True
    foreign = unwrap(state.unflatten(tensors, {})["a.weight"])
    assert error(choice.multiply(x, foreign, None), x @ decode(foreign).t()) < 1e-5


@pytest.mark.parametrize(("width", "rotation"), [(512, None), (320, 64), (1152, 64)])
def test_a_width_that_forces_another_rotation_is_reported(width, rotation, caplog):
    quantized_layer(RUNGS[4], nn.Linear(width, 16))
    assert (f" {rotation}," in caplog.text and "rotation" in caplog.text) if rotation else not caplog.text


@pytest.mark.parametrize(
    ("bits", "words"),
    [(3, "No release"), (4, "0.31"), (5, "No release"), (6, "0.38")],
)
def test_the_command_names_the_oldest_comfyui(bits, words, tmp_path, capsys):
    source = {f"double_blocks.0.img_attn.{name}.weight": torch.randn(256, 256) for name in ("qkv", "proj")}
    save_file(source | {"double_blocks.0.img_attn.norm.key_norm.scale": torch.ones(128)}, tmp_path / "in.safetensors")
    paths = [str(tmp_path / name) for name in ("in.safetensors", "out.safetensors")]
    assert main(["quantize", *paths, "--method", RUNGS[bits]]) == 0
    assert words in capsys.readouterr().out
    written = dict(iter_dequantized(paths[1]))
    assert all(0 < error(written[key], value) < 1.4 * 2.0**-bits for key, value in source.items())


@pytest.mark.parametrize("method", [RUNGS[4], "comfy_kitchen_int8_w8a8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_token_with_float_activations_decodes_nothing(method, dtype, monkeypatch):
    layer = quantized_layer(method, nn.Linear(512, 48, bias=False, dtype=dtype), float_activations=True)
    x = torch.randn(1, 512, dtype=dtype)
    expected = x.float() @ decode(unwrap(layer.weight)).t()
    layer(x)  # The first use checks the kernel against the decoder.
    monkeypatch.setattr(decoded, "decode", None)
    assert error(layer(x), expected) < max(2e-4, torch.finfo(dtype).eps / 2) and not choice.SET_ASIDE
