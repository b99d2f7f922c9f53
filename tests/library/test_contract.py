"""What every registered method must do."""

import copy
from dataclasses import replace

import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from toy import LOW_RANK, NEED_A_GPU, Toy, bits_of, error, quantized_layer, quantized_model, suited_to

from quant_core import QUANT_METHODS, QuantError, QuantizeConfig, estimate_size
from quant_core.kernels import choice, describe_kernel
from quant_core.tensor import unwrap

CASES = [pytest.param((name, "cpu"), id=name) for name in QUANT_METHODS if name not in NEED_A_GPU]
CASES += [pytest.param((name, "cuda"), id=f"{name}-cuda", marks=pytest.mark.gpu) for name in QUANT_METHODS]


@pytest.fixture(params=CASES)
def method(request):
    name, device = request.param
    try:
        QuantizeConfig(name).backend.validate_device(torch.device(device))
    except QuantError as refusal:
        if device == "cpu":
            raise
        pytest.skip(str(refusal))
    with torch.device(device):
        yield name
    assert not choice.SET_ASIDE, "a kernel failed, and its fallback hid that"


# The kernels that run on every CPU and card. The others depend on the hardware, and `describe_kernel` names them.
EVERYWHERE = {
    "bitsandbytes_nf4": "bitsandbytes 4-bit product",
    "bitsandbytes_fp4": "bitsandbytes 4-bit product",
    "bitsandbytes_int8": "bitsandbytes LLM.int8 product",
    "torchao_int8_w8a16": "torchao weight-only product",
    "torchao_fp8_w8a16": "torchao weight-only product",
    "torchao_nvfp4_w4a16": "torchao weight-only product",
    "torchao_int8_w8a8": "torchao integer product",
    "torchao_8da4w": "torchao 8da4w emulation",
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_first_kernel_that_the_device_has_is_the_one_that_runs(method, dtype, monkeypatch):
    layer, x, ran = quantized_layer(method, nn.Linear(256, 96).to(dtype)), torch.randn(20, 256).to(dtype), []
    weight = unwrap(layer.weight)
    kernels = choice.KERNELS.get(weight.layout, [])
    possible = [k.name for k in kernels if k.applies(weight, x.device) and not k.missing_support(x.device)] + [
        choice.DECODE.name
    ]

    def watched(kernel):
        return replace(kernel, run=lambda x, *rest: ran.append((kernel.name, len(x))) or kernel.run(x, *rest))

    monkeypatch.setitem(choice.KERNELS, weight.layout, list(map(watched, kernels)))
    monkeypatch.setattr(choice, "DECODE", watched(choice.DECODE))
    layer(x)
    assert next(name for name, tokens in ran if tokens == len(x)) == EVERYWHERE.get(method, possible[0])
    assert describe_kernel(weight, x.device, dtype).partition(" (")[0] == EVERYWHERE.get(method, possible[0])


def stored(weight):
    return [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_output_is_close_to_the_float_layers(method, dtype):
    layer, x = nn.Linear(256, 96).to(dtype), suited_to(method, torch.randn(2, 3, 7, 256)).to(dtype)
    packed = quantized_layer(method, layer)
    assert isinstance(packed, nn.Linear) and isinstance(packed.weight, QuantizedTensor)
    assert (packed.weight.dtype, packed.weight.shape, packed.weight.requires_grad) == (dtype, (96, 256), False)
    assert packed(x).dtype == dtype
    assert 0 < error(packed(x), layer(x)) < {3: 0.25, 4: 0.25, 5: 0.06, 6: 0.04, 8: 0.05}[bits_of(method)]
    assert packed(x[0, 0, 0]).shape == (96,)


def test_a_flux_sized_layer_takes_its_share_of_bf16(method):
    width = 512 if method == LOW_RANK else 3072  # Its eigenvectors would take long.
    layer = nn.Linear(width, 3072, bias=False, dtype=torch.bfloat16)
    estimate = estimate_size(nn.Sequential(layer), QuantizeConfig(method))
    packed = quantized_layer(method, layer)
    held = sum(tensor.untyped_storage().nbytes() for tensor in stored(packed.weight))
    assert held == estimate == packed.state_dict()["weight"].nbytes
    assert held <= {3: 0.22, 4: 0.29, 5: 0.35, 6: 0.41, 8: 0.52}[bits_of(method)] * layer.weight.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_saved_state_fills_empty_shells(method, dtype, tmp_path):
    config, x = QuantizeConfig(method), torch.randn(5, 256).to(dtype)
    model = quantized_model(config, method, Toy().to(dtype))
    tensors, metadata = config.flatten_state_dict(model.state_dict())
    save_file(tensors, tmp_path / "model.safetensors", metadata)

    with torch.device("meta"):
        shell = Toy()
    config = QuantizeConfig(method, load_prequantized=True)
    config.prepare_for_prequantized_load(shell, dtype)
    assert all(parameter.is_meta for parameter in shell.parameters())
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        state = config.unflatten_state_dict(load_file(tmp_path / "model.safetensors"), file.metadata())
    shell.load_state_dict(state, assign=True)
    assert torch.equal(shell.to(x.device)(x), model(x))


def test_a_change_of_dtype_leaves_the_packed_bytes(method):
    packed, x = quantized_layer(method, nn.Linear(256, 96, bias=False)), torch.randn(4, 256)
    before, output = [tensor.clone() for tensor in stored(packed.weight)], packed(x)
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        assert packed.to(dtype)(x.to(dtype)).dtype == packed.weight.dtype == dtype
        assert all(torch.equal(a, b) for a, b in zip(before, stored(packed.weight), strict=True))
    assert torch.equal(packed(x), output)
    assert torch.equal(copy.deepcopy(packed)(x), output)


def test_dequantized_layers_carry_the_rounding_error(method):
    config, model = QuantizeConfig(method, mode="dequant_once"), Toy()
    model.blocks[0].up.weight.data = suited_to(method, model.blocks[0].up.weight.data)
    original = model.blocks[0].up.weight.clone()
    config.dequantize_model(quantized_model(config, method, model), torch.float32)
    layer = model.blocks[0].up
    assert type(layer) is nn.Linear and type(layer.weight) is nn.Parameter
    assert 0 < error(layer.weight, original) < {3: 0.2, 4: 0.2, 5: 0.05, 6: 0.03, 8: 0.04}[bits_of(method)]


def test_gradients_reach_the_input(method):
    assert QuantizeConfig(method).backend.capabilities()["is_differentiable"]
    layer = nn.Linear(256, 96)
    with torch.inference_mode():
        packed = quantized_layer(method, layer)
    x, direction = torch.randn(2, 4, 256, requires_grad=True), torch.randn(2, 4, 96)
    (got,) = torch.autograd.grad(packed(x), x, direction)
    assert error(got, direction @ packed.weight.dequantize()) < 1e-5


def test_it_compiles_as_one_graph(method):
    assert QuantizeConfig(method).backend.capabilities()["is_compileable"]
    torch.compiler.reset()
    packed, x = quantized_layer(method, nn.Linear(256, 96)), torch.randn(4, 256)
    with torch.no_grad():
        assert torch.equal(torch.compile(packed, backend="aot_eager", fullgraph=True)(x), packed(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_large_zero_and_empty_inputs_give_the_right_output(method, dtype):
    layer = nn.Linear(256, 96).to(dtype)
    layer.weight.data[3] = 0
    packed = quantized_layer(method, layer)
    x = (torch.randn(6, 256).sign() * 1e4).to(dtype)
    x[1], x[2] = 0, 1e4
    expected = nn.functional.linear(x.float(), packed.weight.dequantize().float(), layer.bias.float())
    # A constant token is the worst case for a method that rounds it to 4 bits after a rotation.
    assert error(packed(x), expected) < (0.25 if "a4" in method else 0.06)
    assert error(packed(x)[1], layer.bias) < 1e-2
    assert packed(x[:0].view(2, 0, 256)).shape == (2, 0, 96)


def test_an_all_zero_weight_stays_zero(method):
    layer = nn.Linear(256, 96, bias=False)
    layer.weight.data.zero_()
    packed = quantized_layer(method, layer)
    assert packed.weight.dequantize().abs().max() < 1e-9
    assert packed(torch.randn(4, 256)).abs().max() < 1e-6


def test_the_source_layer_is_not_changed(method):
    layer = nn.Linear(256, 96)
    before = layer.weight.clone()
    backend = QuantizeConfig(method).backend
    packed = (
        quantized_layer(method, layer) if method == LOW_RANK else backend.create_quantized_linear(layer, None, None)
    )
    assert torch.equal(layer.weight, before) and packed.bias is not layer.bias


@pytest.mark.parametrize("shape", [(50, 100), (33, 80), (48, 144), (160, 96)])
def test_an_odd_shape_works_or_stays_in_float(method, shape, caplog):
    layer, x = nn.Linear(shape[1], shape[0]), suited_to(method, torch.randn(3, shape[1]))
    config = QuantizeConfig(method)
    estimate = estimate_size(nn.Sequential(layer), config)
    model = quantized_model(config, method, nn.Sequential(layer))
    assert estimate == sum(tensor.nbytes for tensor in model.state_dict().values())
    if model[0] is layer:
        assert "multiple" in caplog.text
    else:
        assert error(model(x), layer(x)) < 0.3
        state = config.unflatten_state_dict(*config.flatten_state_dict(model.state_dict()))
        assert torch.equal(state["0.weight"].dequantize(), model[0].weight.dequantize())
