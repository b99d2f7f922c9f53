"""Files from the real libraries, in forms that the references do not have, and with damage that is easy to miss."""

import json
import shutil

import producers
import pytest
import torch
import torchao.quantization as ao
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from safetensors.torch import load_file, save_file
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from toy import DATA, FORMATS, error

from quant_core import QuantError, iter_dequantized, load_prequantized
from quant_core.checkpoints.opening import open_checkpoint
from quant_core.cli import main
from quant_core.sources import open_source

LAYER = "blocks.0.attn.qkv."


def integers(bits, **more):
    return {"weights": {"num_bits": bits, "type": "int", "strategy": "group", "group_size": 32, **more}}


def changed(name, folder, key, change):
    """A reference with one tensor changed, or without it if `change` gives None."""
    source = open_source(DATA / "formats" / name)
    tensors = source.tensors | {LAYER + key: change(source.tensors[LAYER + key])}
    save_file({k: v.clone() for k, v in tensors.items() if v is not None}, folder / "m.safetensors", source.metadata)
    if source.config:
        shutil.copy(DATA / "formats" / name / "config.json", folder)
    return folder / "m.safetensors"


def edit_config(folder, **changes):
    content = json.loads((folder / "config.json").read_text())
    content["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(content))


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_the_headers_alone_give_every_layers_shape(folder):
    tensors = open_checkpoint(folder, headers_only=True).tensors
    assert all(tensors[key].shape == value.shape for key, value in load_file(folder / "expected.safetensors").items())


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_zero_points_of_one_row_or_one_group_are_read_and_written(bits, tmp_path):
    weights = {"a.weight": torch.randn(1, 64), "b.weight": torch.randn(50, 32), "c.weight": torch.randn(1, 32)}
    expected = producers.write_compressed_tensors(tmp_path / "in", weights, {}, integers(bits, symmetric=False))
    assert main(["convert", str(tmp_path / "in"), str(tmp_path / "out"), "--dialect", "compressed-tensors"]) == 0
    for folder in ("in", "out"):
        assert all(error(value, expected[key]) < 1e-6 for key, value in iter_dequantized(tmp_path / folder))


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_overlapping_patterns_are_settled_as_the_library_does(prefix, tmp_path):
    expected = producers.write_compressed_tensors(tmp_path / "m", {"a.b.weight": torch.randn(8, 64)}, {}, integers(4))
    groups = [integers(8) | {"targets": ["Linear", r"re:a\.b"]}, integers(4) | {"targets": [r"re:a.*"]}]
    groups.append(integers(2) | {"targets": [r"re:a\..*"]})
    edit_config(tmp_path / "m", config_groups=dict(enumerate(groups)))
    tensors = load_file(tmp_path / "m" / "model.safetensors")
    save_file({prefix + key: value for key, value in tensors.items()}, tmp_path / "m" / "renamed.safetensors")
    decoded = dict(iter_dequantized(tmp_path / "m" / "renamed.safetensors"))
    assert error(decoded[prefix + "a.b.weight"], expected["a.b.weight"]) < 1e-6


def test_numbers_in_a_config_may_be_respelled_but_must_be_whole(tmp_path):
    folder = tmp_path / "a"  # A name that any message contains.
    expected = producers.write_compressed_tensors(folder, {"b.weight": torch.randn(8, 64)}, {}, integers(4))
    edit_config(folder, config_groups={"0": integers(4.0, group_size="32") | {"targets": ["Linear"]}})
    assert error(dict(iter_dequantized(folder))["b.weight"], expected["b.weight"]) < 1e-6
    edit_config(folder, config_groups={"0": integers(4, group_size="n/a") | {"targets": ["Linear"]}})
    with pytest.raises(QuantError, match=r"^a: .*layer b .*group_size as 'n/a'"):
        dict(iter_dequantized(folder))


def test_partial_fp8_blocks_under_the_config_of_transformers(tmp_path):
    reference = DATA / "formats" / "ct_fp8_block"
    tensors = {k.replace("_scale", "_scale_inv"): v for k, v in load_file(reference / "model.safetensors").items()}
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    got, wanted = dict(iter_dequantized(tmp_path)), dict(iter_dequantized(reference))
    assert torch.equal(got[LAYER + "weight"], wanted[LAYER + "weight"])


def write_torchao(path, weight):
    tensors, metadata = flatten_tensor_state_dict({"a.weight": weight})
    save_file(tensors, path, metadata)
    return path


@pytest.mark.parametrize("granularity", [ao.PerRow(), ao.PerTensor()], ids=["row", "tensor"])
def test_torchaos_zero_points_reach_the_product(granularity, tmp_path):
    values = torch.randn(20, 64) + 2
    weight = ao.Int8Tensor.from_hp(values, granularity, mapping_type=ao.MappingType.ASYMMETRIC)
    model = load_prequantized(producers.module_of({"a.weight": values}), write_torchao(tmp_path / "m.sft", weight))
    assert error(model.a(torch.eye(64)), weight.dequantize().T) < 1e-6


def test_six_bit_floats_are_named(tmp_path):
    path = write_torchao(tmp_path / "m.sft", MXTensor.to_mx(torch.randn(8, 64), "fp6_e2m3", 32))
    with pytest.raises(QuantError, match=r"layer a .*fp6_e2m3"):
        dict(iter_dequantized(path))
    producers.write_compressed_tensors(tmp_path / "m", {"a.weight": torch.randn(8, 64)}, {}, PRESET_SCHEMES["MXFP6A16"])
    with pytest.raises(QuantError, match=r"layer a .*6 bits"):
        dict(iter_dequantized(tmp_path / "m"))


@pytest.mark.parametrize(
    ("name", "key", "change"),
    [
        ("comfy_legacy_scaled_fp8", "scale_weight", lambda scale: None),
        ("ct_fp8_channel", "weight_scale", lambda scale: None),
        ("ct_fp8_block", "weight_scale", lambda scale: None),
        ("ct_mxfp8", "weight_scale", lambda scale: None),
        ("ct_nvfp4", "weight_global_scale", lambda scale: scale * torch.inf),
        ("ct_nvfp4", "input_global_scale", lambda scale: scale * torch.inf),
        ("torchao_int8_w8a16", "_weight_scale", lambda scale: scale[:48]),
        ("torchao_fp8_w8a16", "_weight_scale", lambda scale: scale[:1]),
        ("torchao_intx_int4", "_weight_scale", lambda scale: scale[:, :2].contiguous()),
        ("torchao_intx_int4", "_weight_zero_point", lambda zero: zero[:48]),
        ("torchao_int8_w8a16", "_weight_qdata", lambda codes: codes.float()),
    ],
)
def test_damage_that_would_still_decode(name, key, change, tmp_path):
    with pytest.raises(QuantError, match=r"m\.safetensors.*blocks\.0\.attn\.qkv"):
        dict(iter_dequantized(changed(name, tmp_path, key, change)))


@pytest.mark.parametrize("table", ["absmax", "quant_map", "nested_absmax", "nested_quant_map"])
def test_a_table_of_bitsandbytes_may_have_a_spare_dimension(table, tmp_path):
    decoded = dict(iter_dequantized(changed("bnb_nf4_dq", tmp_path, f"weight.{table}", lambda tensor: tensor[None])))
    whole = dict(iter_dequantized(DATA / "formats" / "bnb_nf4_dq"))
    assert torch.equal(decoded[LAYER + "weight"], whole[LAYER + "weight"])


def test_plain_fp8_may_lie_beside_scaled_fp8():
    tensors = load_file(DATA / "formats" / "comfy_legacy_scaled_fp8" / "model.safetensors")
    plain = {"other.weight": torch.randn(8, 8), "shared.weight": torch.full((8, 8), 448.0)}
    plain = {key: value.to(torch.float8_e4m3fn) for key, value in plain.items()}
    decoded = dict(iter_dequantized(tensors | plain))
    assert all(torch.equal(decoded[key], value.float()) for key, value in plain.items())


def test_fp8_with_a_scale_under_an_unknown_name():
    with pytest.raises(QuantError, match=r"a\.weight .*quantized"):
        dict(iter_dequantized({"a.weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "a.scale": torch.ones(())}))


def test_the_older_scales_on_float_layers_and_convolutions():
    weights = {"a.": torch.randn(4, 4).half(), "b.": torch.randn(4, 4, 2, 2).to(torch.float8_e4m3fn)}
    tensors = {"scaled_fp8": torch.zeros(2)}
    for layer, weight in weights.items():
        tensors |= {f"{layer}weight": weight, f"{layer}scale_weight": torch.tensor([0.5])}
        tensors[f"{layer}scale_input"] = torch.ones(())
    decoded = dict(iter_dequantized(tensors))
    assert len(decoded) == 2 and all(torch.equal(decoded[f"{k}weight"], w.float() / 2) for k, w in weights.items())


@pytest.mark.parametrize("name", ["bnb_nf4", "gguf_q4_0"])
def test_the_caller_may_write_to_what_is_decoded(name):
    folder = DATA / "formats" / name
    assert not any(value.zero_().any() for _, value in iter_dequantized(folder))
    assert all(value.any() for _, value in iter_dequantized(folder))
