"""Known layouts as other node packs and converters mark and store them, and the refusals of what cannot be known."""

import json
import shutil

import gguf
import producers
import pytest
import torch
from safetensors.torch import load_file, save_file
from toy import DATA, FORMATS, error

from quant_core import QuantError, iter_dequantized
from quant_core.checkpoints.opening import open_checkpoint
from quant_core.checkpoints.state import flatten, unflatten
from quant_core.sources import open_source
from quant_core.tensor import unwrap

FP8 = torch.float8_e4m3fn
ROTATED = {"per_channel": True, "convrot": True, "convrot_groupsize": 256}


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def int8(fields, **options):
    tensors, _, decoded = producers.kitchen(
        {"a.weight": torch.randn(96, 256)}, "TensorWiseINT8Layout", fields, **options
    )
    return tensors, decoded["a.weight"]


def assert_read(source, expected, layout=None, tolerance=1e-6):
    """Also after a save."""
    weight = open_checkpoint(source, fast=True).tensors["a.weight"]
    assert layout is None or unwrap(weight).layout == layout
    assert error(dict(iter_dequantized(unflatten(*flatten({"a.weight": weight}))))["a.weight"], expected) < tolerance


def refusal(source):
    with pytest.raises(QuantError) as caught:
        dict(iter_dequantized(source))
    assert "update" not in str(caught.value).lower() and "KeyError" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"convrot": True, "convrot_groupsize": 64, "per_row": True}, ROTATED | {"convrot_groupsize": 64}),
        ({"convrot": True, "in_features": 256, "orig_dtype": "torch.bfloat16"}, ROTATED),
        ({"convrot": False, "per_row": True}, {"per_channel": True}),
        ({"convrot": False, "per_row": False}, {}),
    ],
)
def test_int8_whose_marker_names_no_format(fields, options):
    assert_read(*int8(fields, **options), "int8")


@pytest.mark.parametrize("scale", ["weight_scale", "scale_weight"])
@pytest.mark.parametrize("extra", [{}, {"a.comfy_quant": marker()}])
def test_int8_that_does_not_say_whether_it_is_rotated(scale, extra):
    tensors, _ = int8({}, **ROTATED)
    message = refusal({"a.weight": tensors["a.weight"], f"a.{scale}": tensors["a.weight_scale"], **extra})
    assert "int8" in message and "rotated" in message and "compressed-tensors" not in message


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        (marker(format="int8_tensorwise", quarot=True), "'quarot'"),
        (marker(format="nvfp4", convrot=True), "Hadamard"),
        (marker(format="awq_w4a16"), "'awq_w4a16'"),
        (torch.zeros(29, dtype=torch.uint8), "download"),
        (marker(format="int4_cr", orig_shape=[96, 512]), "'int4_cr'"),
    ],
)
def test_a_marker_that_is_not_understood_is_named(stored, words):
    assert words in refusal(int8({})[0] | {"a.comfy_quant": stored})


def write_with_markers_in_gguf(path, tensors, fields):
    writer = gguf.GGUFWriter(path, "flux")
    writer.add_string("comfy.gguf.quant.a.weight", json.dumps(fields))
    for key in ("a.weight", "a.weight_scale"):
        writer.add_tensor(key, tensors[key].numpy())
    producers.finish_gguf(writer)
    return path


@pytest.mark.parametrize("is_rotated", [True, False], ids=["today's converter", "the first, which did not rotate"])
def test_q8_cr(is_rotated, tmp_path):
    tensors, expected = int8({}, **ROTATED | {"convrot": is_rotated})
    fields = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}
    path = write_with_markers_in_gguf(
        tmp_path / "m.gguf", tensors, fields | {"weight_rotated": True} if is_rotated else fields
    )
    assert_read(path, expected, "int8")
    assert not open_checkpoint(path, headers_only=True).metadata


@pytest.mark.parametrize("backing", ["w4a4", "w4a8"])
def test_q4_cr(backing, tmp_path):
    tensors, _, decoded = producers.kitchen({"a.weight": torch.randn(96, 256)}, "TensorCoreConvRotW4A4Layout", {})
    fields = {"format": "int4_cr", "backing": backing, "convrot_groupsize": 256, "quant_group_size": 64}
    tensors["a.weight_scale"] = tensors["a.weight_scale"].half()
    path = write_with_markers_in_gguf(tmp_path / "m.gguf", tensors, fields | {"orig_shape": [96, 256], "sym": True})
    assert_read(path, decoded["a.weight"], "rotated_int4", 1e-3)


def in_blocks(dtype, block, shape=(256, 384)):
    """Codes, a scale for each block, and their product."""
    codes = torch.randn(shape).mul(40).clamp(-127, 127).to(dtype)
    scale = torch.rand(-(-shape[0] // block[0]), -(-shape[1] // block[1])) + 0.1
    return codes, scale, codes.float() * torch.kron(scale, torch.ones(block))[: shape[0], : shape[1]]


@pytest.mark.parametrize(
    ("fields", "dtype", "block", "stored"),
    [
        ({"format": "int8_blockwise", "group_size": 128}, torch.int8, (128, 128), lambda s: s),
        ({"format": "int8_blockwise", "params": {"group_size": 64}}, torch.int8, (64, 64), torch.flatten),
        ({"format": "int8_blockwise", "group_size": 100}, torch.int8, (100, 100), lambda s: s),
        ({"format": "int8_blockwise"}, torch.int8, (32, 32), lambda s: s),
        ({"format": "int8_blockwise", "block_size": [128, 128]}, torch.int8, (128, 128), lambda s: s),
        ({"format": "int8_lodewise", "group_size": 128}, torch.int8, (1, 128), lambda s: s),
        ({"format": "float8_e4m3fn_blockwise", "group_size": 64}, FP8, (64, 64), lambda s: s),
        ({"format": "float8_e4m3fn", "group_size": 16}, FP8, (256, 384), torch.flatten),
        ({"format": "float8_e4m3fn_rowwise"}, FP8, (1, 384), torch.flatten),
        ({"format": "float8_e4m3fn"}, FP8, (1, 64), lambda s: s[..., None]),
    ],
)
def test_scales_by_block(fields, dtype, block, stored):
    codes, scale, expected = in_blocks(dtype, block)
    tensors = {"a.weight": codes, "a.comfy_quant": marker(**fields), "a.input_scale": torch.ones(())}
    assert_read(tensors | {"a.weight_scale": stored(scale)}, expected)
    assert open_checkpoint(tensors | {"a.weight_scale": stored(scale)}).tensors["a.weight"]._qdata.is_set_to(codes)
    if scale.shape[1] > 1:
        assert "layer a" in refusal(tensors | {"a.weight_scale": scale.t().contiguous()})


@pytest.mark.parametrize(("name", "dtype"), [("int8_blockwise", torch.int8), ("float8_e4m3fn", FP8)])
@pytest.mark.parametrize(("shape", "is_clear"), [((256, 576), True), ((256, 192), True), ((960, 960), False)])
def test_partial_blocks_of_a_size_that_the_marker_does_not_give(name, dtype, shape, is_clear):
    codes, scale, expected = in_blocks(dtype, (128, 128), shape)
    tensors = {"a.weight": codes, "a.weight_scale": scale, "a.comfy_quant": marker(format=name)}
    if is_clear:
        assert_read(tensors, expected)
    else:
        assert "128 and 120" in refusal(tensors)


def test_the_older_scaled_fp8_with_a_scale_for_each_run_of_a_row():
    codes, scale, expected = in_blocks(FP8, (1, 64))
    scales = {"a.scale_weight": scale[..., None], "a.scale_input": torch.ones_like(scale)}
    assert_read({"a.weight": codes, **scales}, expected)


@pytest.mark.parametrize("name", ["comfy_float8_e4m3fn", "comfy_int8_convrot", "comfy_nvfp4", "comfy_mxfp8"])
def test_comfyuis_codes_and_markers_cast_to_floats(name):
    tensors = open_source(DATA / "formats" / name).tensors
    decoded = dict(iter_dequantized({key: value.float() for key, value in tensors.items()}))
    for key, wanted in load_file(DATA / "formats" / name / "expected.safetensors").items():
        assert error(decoded[key], wanted) < 6e-3


def test_mxfp8_with_a_second_scale_for_older_cards():
    tensors, _, decoded = producers.kitchen(
        {"a.weight": torch.randn(96, 256)}, "TensorCoreMXFP8Layout", {"format": "hybrid_mxfp8", "group_size": 32}
    )
    assert_read(tensors | {"a.weight_scalar": torch.ones(())}, decoded["a.weight"], "mxfp8")


@pytest.mark.parametrize(
    ("dtype", "fields"), [(FP8, None), (FP8, {"format": "float8_e4m3fn"}), (torch.int8, {"format": "int8_tensorwise"})]
)
@pytest.mark.parametrize("count", [1, 6])
def test_a_quantized_convolution_is_decoded(dtype, fields, count):
    codes, scale = torch.randn(6, 4, 1, 2, 2).mul(30).to(dtype), torch.rand(count)
    tensors = {"a.weight": codes, "a.weight_scale": scale} | ({"a.comfy_quant": marker(**fields)} if fields else {})
    [(_, decoded)] = iter_dequantized(tensors)
    assert torch.equal(decoded, codes.float() * scale.view(-1, 1, 1, 1, 1))


def test_model_optimizers_nvfp4_is_read_only_with_its_config(tmp_path):
    """It has compressed-tensors' codes and block scales, and the reciprocal of its global scale."""
    reference, tensors = DATA / "formats" / "ct_nvfp4", {}
    for key, value in load_file(reference / "model.safetensors").items():
        name = key.replace("_packed", "").replace("weight_global_scale", "weight_scale_2").replace("_global", "")
        tensors[name] = 1 / value.reshape(()) if "global" in key else value
    save_file(tensors, tmp_path / "model.safetensors")
    assert "config.json" in refusal(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "modelopt"}}))
    decoded = dict(iter_dequantized(tmp_path))
    assert all(error(decoded[k], w) < 4e-3 for k, w in load_file(reference / "expected.safetensors").items())


def test_fp8_whose_scales_are_in_another_file(tmp_path):
    weights = {f"blocks.{index}.weight": torch.randn(32, 32) for index in range(6)}
    torch.save({"module": {key: value.to(FP8) for key, value in weights.items()}}, tmp_path / "plain.pth")
    assert len(dict(iter_dequantized(tmp_path / "plain.pth"))) == 6
    assert "missing" in refusal({key: (value * 448 / value.abs().max()).to(FP8) for key, value in weights.items()})


@pytest.mark.parametrize(("codes", "name"), [("int8_weight", "TurboDiffusion"), ("weight", "SDNQ")])
def test_codes_beside_a_plain_scale_are_refused_by_name(codes, name):
    assert name in refusal({f"a.{codes}": torch.ones(128, 128, dtype=torch.int8), "a.scale": torch.ones(1, 1)})


def scales_of(tensors):
    words = ("scale", "absmax", "amax", "SCB", "quant_map")
    return [key for key in tensors if key.startswith("blocks.0.attn.qkv") and any(word in key for word in words)]


@pytest.mark.parametrize("folder", [f for f in FORMATS if (f / "model.safetensors").exists()], ids=lambda f: f.name)
def test_no_scale_may_be_whole_numbers_transposed_halved_or_of_another_fp8(folder, tmp_path):
    source = open_source(folder)
    if source.config:
        shutil.copy(folder / "config.json", tmp_path)
    assert scales_of(source.tensors)
    for key in scales_of(source.tensors):
        scale = source.tensors[key]
        damaged = [scale.float().mul(100).to(dtype) for dtype in (torch.int32, torch.int8)]
        if scale.dtype in (FP8, torch.float8_e8m0fnu):
            damaged.append(scale.view(torch.float8_e5m2))
        if scale.ndim == 2 and 1 < scale.shape[0] != scale.shape[1] > 1:
            damaged.append(scale.t())
        if scale.element_size() == 1:
            damaged.append(scale[..., : scale.shape[-1] // 2])
        for value in damaged:
            tensors = {name: tensor.contiguous().clone() for name, tensor in (source.tensors | {key: value}).items()}
            save_file(tensors, tmp_path / "model.safetensors", source.metadata)
            with pytest.raises(QuantError, match=r"blocks\.0\.attn\.qkv"):
                dict(iter_dequantized(tmp_path))
                pytest.fail(f"{key} as {value.dtype} {tuple(value.shape)}")
