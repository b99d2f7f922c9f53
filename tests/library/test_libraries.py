"""Each method against the library that it stands for: the same numbers, and files that the library reads."""

import copy
import sys

import bitsandbytes as bnb
import comfy_kitchen.tensor as kitchen
import pytest
import torch
import torchao.quantization as ao
from torch import nn
from torchao.prototype.mx_formats import inference_workflow as mx
from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict
from torchao.quantization.linear_quant_modules import Int8DynActInt4WeightQuantizer
from torchao.quantization.quantize_.common import KernelPreference
from toy import NEED_A_GPU, error, quantized_layer

from quant_core import QUANT_METHODS, QuantError, QuantizeConfig
from quant_core.dialects.adoption import adopt
from quant_core.kernels import describe_kernel
from quant_core.layers import QuantLinear
from quant_core.tensor import is_packed, unwrap, wrap


def flat(method, packed):
    return QuantizeConfig(method).flatten_state_dict(nn.Sequential(packed).state_dict())


@pytest.mark.parametrize(
    ("method", "layout", "options"),
    [
        ("comfy_kitchen_int8_w8a8", "TensorWiseINT8Layout", {"per_channel": True, "convrot": True}),
        ("comfy_kitchen_int4_w4a4", "TensorCoreConvRotW4A4Layout", {}),
        ("comfy_kitchen_fp8_w8a8", "TensorCoreFP8Layout", {"scale": "recalculate"}),
        ("comfy_kitchen_mxfp8", "TensorCoreMXFP8Layout", {}),
        ("comfy_kitchen_nvfp4", "TensorCoreNVFP4Layout", {}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_comfy_kitchen(method, layout, options, dtype):
    layer, x = nn.Linear(512, 96), torch.randn(2, 40, 512).to(dtype)
    theirs = kitchen.QuantizedTensor.from_float(layer.weight.detach(), layout, **options)
    packed = quantized_layer(method, layer)
    assert torch.equal(packed.weight.dequantize(), theirs.dequantize())
    tensors, _ = flat(method, packed)
    for key, wanted in theirs.state_dict("0.weight").items():
        assert torch.equal(tensors[key].flatten().view(torch.uint8), wanted.flatten().view(torch.uint8))
    assert torch.equal(adopt(theirs).dequantize(), theirs.dequantize()) and is_packed(adopt(theirs))
    with torch.inference_mode():
        assert torch.equal(packed(x), nn.functional.linear(x, theirs.to(dtype), layer.bias.to(dtype)))


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(("blocksize", "nested"), [(64, True), (128, False)])
def test_bitsandbytes_4bit(kind, blocksize, nested):
    layer, x = nn.Linear(256, 96), torch.randn(5, 256)
    codes, state = bnb.functional.quantize_4bit(
        layer.weight.detach(), blocksize=blocksize, compress_statistics=nested, quant_type=kind
    )
    packed = quantized_layer(f"bitsandbytes_{kind}", layer, blocksize=blocksize, compress_statistics=nested)
    assert error(packed.weight.dequantize(), bnb.functional.dequantize_4bit(codes, state)) < 1e-6
    with torch.no_grad():
        assert torch.equal(packed(x), bnb.matmul_4bit(x, codes, state, bias=layer.bias))

    tensors, _ = flat(f"bitsandbytes_{kind}", packed)
    parts = {key: value for key, value in tensors.items() if key.startswith("0.weight.")}
    theirs = bnb.nn.Params4bit.from_prequantized(tensors["0.weight"], parts, device="cpu")
    assert torch.equal(theirs.data, codes) and theirs.quant_state == state


def test_bitsandbytes_4bit_with_blocks_that_cross_rows():
    layer, x = nn.Linear(80, 48), torch.randn(5, 80)
    packed = quantized_layer("bitsandbytes_nf4", layer)
    codes, state = bnb.functional.quantize_4bit(layer.weight.view(1, -1), compress_statistics=True, quant_type="nf4")
    weight = bnb.functional.dequantize_4bit(codes, state).view(48, 80)
    assert error(packed(x), nn.functional.linear(x, weight, layer.bias)) < 1e-5


def test_bitsandbytes_int8():
    layer, x = nn.Linear(256, 96), torch.randn(5, 256)
    x[:, 7] = 30
    theirs = bnb.nn.Linear8bitLt(256, 96, has_fp16_weights=False, threshold=6.0)
    theirs.load_state_dict(layer.state_dict())
    theirs = nn.Sequential(theirs.to("cpu")).eval()
    packed = quantized_layer("bitsandbytes_int8", layer)
    tensors, _ = flat("bitsandbytes_int8", packed)
    assert tensors.keys() == theirs.state_dict().keys()
    assert all(torch.equal(tensors[key], value) for key, value in theirs.state_dict().items())
    with torch.no_grad():
        assert torch.equal(packed(x), theirs(x))


def emulated_mx(element):
    return mx.MXDynamicActivationMXWeightConfig(
        activation_dtype=element, weight_dtype=element, kernel_preference=KernelPreference.EMULATED
    )


TORCHAO = {
    "torchao_int8_w8a16": ao.Int8WeightOnlyConfig(set_inductor_config=False),
    "torchao_int8_w8a8": ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
    "torchao_fp8_w8a16": ao.Float8WeightOnlyConfig(set_inductor_config=False),
    "torchao_mxfp8_w8a8": emulated_mx(torch.float8_e4m3fn),
    "torchao_mxfp4_w4a4": emulated_mx(torch.float4_e2m1fn_x2),
    "torchao_nvfp4_w4a16": mx.NVFP4WeightOnlyConfig(),
}


@pytest.mark.parametrize("method", TORCHAO)
def test_torchao(method, caplog):
    layer, x = nn.Linear(256, 96, dtype=torch.bfloat16), torch.randn(5, 256, dtype=torch.bfloat16)
    theirs = nn.Sequential(copy.deepcopy(layer))
    ao.quantize_(theirs, TORCHAO[method])
    packed = quantized_layer(method, layer)
    with torch.no_grad():
        assert torch.equal(packed(x), theirs(x))
    assert "failed" not in caplog.text
    assert error(packed.weight.dequantize(), theirs[0].weight.dequantize()) < 5e-3

    state, left = unflatten_tensor_state_dict(*flat(method, packed))
    assert not left and state.keys() == {"0.weight", "0.bias"}
    assert torch.equal(state["0.weight"].dequantize(), theirs[0].weight.dequantize())


def test_torchao_8da4w():
    layer, x = nn.Linear(256, 96), torch.randn(5, 256)
    theirs = Int8DynActInt4WeightQuantizer(groupsize=128).quantize(nn.Sequential(copy.deepcopy(layer)))
    packed = quantized_layer("torchao_8da4w", layer)
    tensors, _ = flat("torchao_8da4w", packed)
    assert tensors.keys() == theirs.state_dict().keys()
    assert all(torch.equal(tensors[key], value) for key, value in theirs.state_dict().items())
    with torch.no_grad():
        assert torch.equal(packed(x), theirs(x))


def test_torchao_int4_is_its_affine_rounding_in_its_own_class():
    layer = nn.Linear(256, 96)
    scale, zero = ao.utils.get_groupwise_affine_qparams(layer.weight.detach(), 4, 128, torch.bfloat16)
    scale, zero = scale.float().unsqueeze(-1), zero.float().unsqueeze(-1)
    codes = ((layer.weight.view(96, 2, 128) - zero) / scale).round().clamp(-8, 7)
    packed = quantized_layer("torchao_int4_w4a16", layer)
    assert error(packed.weight.dequantize(), (codes * scale + zero).view(96, 256)) < 5e-3

    state, _ = unflatten_tensor_state_dict(*flat("torchao_int4_w4a16", packed))
    assert isinstance(state["0.weight"], ao.Int4Tensor) and state["0.weight"].shape == (96, 256)


@pytest.mark.parametrize("method", ["torchao_fp8_w8a8", "torchao_nvfp4_w4a4"])
def test_a_layer_for_another_card_is_decoded_here(method, caplog):
    weight, x = torch.randn(96, 256), torch.randn(5, 256)
    layer = QuantLinear(wrap(QUANT_METHODS[method].config_factory({}).pack(weight, torch.float32)), None)
    assert unwrap(layer.weight).settings["_data"]["act_quant_kwargs"]
    assert error(layer(x), x @ weight.T) < 0.12
    assert "compute capability" in describe_kernel(unwrap(layer.weight), x.device, x.dtype) and not caplog.text


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU may run it")
@pytest.mark.parametrize("method", NEED_A_GPU)
def test_a_method_that_cannot_run_here_names_one_that_can(method):
    model = nn.Sequential(nn.Linear(256, 96))
    with pytest.raises(QuantError, match="compute capability") as refusal:
        QuantizeConfig(method).quantize_model(model)
    assert type(model[0]) is nn.Linear
    quantized_layer(str(refusal.value).rstrip(".").split()[-1], model[0])


@pytest.mark.parametrize("method", ["bitsandbytes_nf4", "torchao_int8_w8a16"])
def test_a_missing_library_gives_its_install_command(method, monkeypatch):
    library = method.partition("_")[0]
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(QuantError, match=f"pip install --upgrade {library}"):
        quantized_layer(method, nn.Linear(256, 96))
    quantized_layer("fouroversix_nvfp4", nn.Linear(256, 96))
