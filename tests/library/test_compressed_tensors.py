"""Both ways against the real compressed-tensors library."""

import json

import producers
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file
from torch import nn
from toy import error, quantized_layer

from quant_core import QuantError, QuantizeConfig, iter_dequantized
from quant_core.layouts.affine import pack_bits, unpack_bits


def integers(bits, strategy, symmetric=True, **more):
    return {"weights": {"num_bits": bits, "type": "int", "strategy": strategy, "symmetric": symmetric, **more}}


def floats(bits, strategy, **more):
    return {"weights": {"num_bits": bits, "type": "float", "strategy": strategy, **more}}


DYNAMIC = {"input_activations": {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}}
SCHEMES = {
    "int4 by 32, asymmetric": integers(4, "group", False, group_size=32),
    "int3 by 16": integers(3, "group", group_size=16),
    "int2 by row, asymmetric": integers(2, "channel", False),
    "int6 by 32, asymmetric": integers(6, "group", False, group_size=32),
    "int8 by tensor": integers(8, "tensor"),
    "int8 by tensor, asymmetric": integers(8, "tensor", False) | DYNAMIC,
    "int8 by row, asymmetric, dynamic": integers(8, "channel", False) | DYNAMIC,
    "int4 by 32, dynamic": integers(4, "group", group_size=32) | DYNAMIC,
    "fp8 by tensor": floats(8, "tensor"),
    "fp8 by 32": floats(8, "group", group_size=32),
    "fp8 in partial blocks": floats(8, "block", block_structure=[16, 64]),
    "nvfp4": floats(4, "tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn, zp_dtype=torch.float8_e4m3fn),
    "mxfp4": floats(4, "group", group_size=32, scale_dtype=torch.uint8, zp_dtype=torch.uint8),
    "mxfp8": floats(8, "group", group_size=32, scale_dtype=torch.uint8, zp_dtype=torch.uint8),
}


@pytest.mark.parametrize("compress", [True, False], ids=["compressed", "scales beside floats"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_reading_what_the_library_writes(scheme, compress, tmp_path):
    weights = {"a.0.weight": torch.randn(50, 96).bfloat16(), "b.weight": torch.randn(130, 160).bfloat16()}
    expected = producers.write_compressed_tensors(tmp_path, weights, {}, SCHEMES[scheme], compress)
    decoded = dict(iter_dequantized(tmp_path))
    assert decoded.keys() == weights.keys()
    assert all(error(decoded[key], wanted) < 4e-3 for key, wanted in expected.items())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_codes_that_were_cast_to_floats_are_still_codes(scheme, dtype, tmp_path):
    expected = producers.write_compressed_tensors(
        tmp_path, {"a.weight": torch.randn(64, 128).bfloat16() / 20}, {}, SCHEMES[scheme]
    )
    tensors = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    save_file({k: v if "global" in k else v.to(dtype) for k, v in tensors.items()}, tmp_path / "model.safetensors")
    if "a.weight_shape" in tensors:
        with pytest.raises(QuantError, match="cast"):
            dict(iter_dequantized(tmp_path))
    else:
        assert error(dict(iter_dequantized(tmp_path))["a.weight"], expected["a.weight"]) < 4e-3


@pytest.mark.parametrize("compress", [True, False])
def test_cast_codes_whose_largest_scale_is_one(compress, tmp_path):
    weight = torch.randn(64, 128).bfloat16() * 10
    weight[0, 0] = -127.5
    scheme = integers(8, "channel") | {"input_activations": {"num_bits": 8, "strategy": "token", "dynamic": True}}
    expected = producers.write_compressed_tensors(tmp_path, {"a.weight": weight}, {}, scheme, compress)
    tensors = {key: value.bfloat16().clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert error(dict(iter_dequantized(tmp_path))["a.weight"], expected["a.weight"]) < 4e-3


def test_weights_that_were_fp8_before_they_got_their_scales_are_not_codes(tmp_path):
    weights = {"a.weight": torch.randn(64, 128).to(torch.float8_e4m3fn).bfloat16()}
    expected = producers.write_compressed_tensors(tmp_path, weights, {}, SCHEMES["fp8 by 32"], compress=False)
    assert error(dict(iter_dequantized(tmp_path))["a.weight"], expected["a.weight"]) < 4e-3


@pytest.mark.parametrize(
    ("method", "options", "scheme"),
    [
        ("int4", {}, integers(4, "group", group_size=128)),
        ("int4", {"group_size": 32, "symmetric": False}, integers(4, "group", False, group_size=32)),
        ("int8", {"group_size": -1}, integers(8, "channel")),
        ("int8", {"symmetric": False}, integers(8, "group", False, group_size=128)),
        ("fp8", {"strategy": "tensor"}, floats(8, "tensor")),
        ("fp8", {}, floats(8, "channel")),
        ("fp8", {"strategy": "block"}, floats(8, "block", block_structure=[128, 128])),
    ],
)
def test_the_methods_round_as_the_library_does_and_it_reads_their_files(method, options, scheme, tmp_path):
    layer = nn.Linear(384, 150, bias=False)
    expected = producers.write_compressed_tensors(tmp_path, {"0.weight": layer.weight.detach()}, {}, scheme)["0.weight"]
    packed = nn.Sequential(quantized_layer(f"compressed_tensors_{method}", layer, **options))
    assert error(packed[0].weight.dequantize(), expected) < 1e-6

    tensors, metadata = QuantizeConfig(f"compressed_tensors_{method}").flatten_state_dict(packed.state_dict())
    assert ("0.weight_zero_point" in tensors) == (options.get("symmetric") is False)
    config = json.loads(metadata["quantization_config"])
    theirs = producers.read_with_compressed_tensors(tensors, config, {"0.weight": (150, 384)})
    assert error(theirs["0.weight"], expected) < 1e-6


@pytest.mark.parametrize("bits", range(1, 9))
def test_bit_packing_equals_the_librarys_for_random_shapes(bits):
    for rows, columns in torch.randint(1, 100, (20, 2)).tolist():
        values = torch.randint(-(1 << bits - 1), 1 << bits - 1, (rows, columns), dtype=torch.int8)
        assert torch.equal(pack_bits(values, bits).view(torch.int32), pack_to_int32(values, bits))
        assert torch.equal(unpack_bits(pack_bits(values, bits), bits, columns), values)
