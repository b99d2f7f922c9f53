import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from toy import DATA, FORMATS, METHODS, Reference, Toy, error

from quant_core import QuantError, QuantizeConfig, iter_dequantized, load_prequantized
from quant_core.checkpoints.state import flatten, unflatten
from quant_core.sources import open_source
from quant_core.tensor import is_packed, unwrap

each_reference = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
WEIGHT_ONLY = ("a16", "ct_pack", "ct_mxfp", "gguf", "nf4", "bnb_fp4", "intx")


def tolerance(folder):
    """ComfyUI rounds its scales to bfloat16 before it multiplies. Others differ in the order of the arithmetic."""
    return 6e-3 if "comfy" in folder.name else 2e-7 if folder.name.startswith(("bnb_int8", "fouroversix_nv")) else 0


def test_there_are_57_references():
    assert len(FORMATS) == 57


@each_reference
def test_a_reference_decodes_as_its_own_library_decodes_it(folder):
    expected, tensors = load_file(folder / "expected.safetensors"), dict(iter_dequantized(folder))
    assert tensors.keys() == expected.keys() | {"blocks.0.attn.qkv.bias", "norm.weight"}
    for key, wanted in expected.items():
        assert tensors[key].dtype == torch.float32 and error(tensors[key].to(wanted.dtype), wanted) <= tolerance(folder)


@each_reference
def test_a_reference_fills_a_model_and_stays_packed_through_a_save(folder, tmp_path):
    def load(path):
        with torch.device("meta"):
            return load_prequantized(Reference(with_tables=folder.name.startswith("executorch")), path)

    model = load(folder)
    tensors, metadata = flatten(model.state_dict())
    save_file(tensors, tmp_path / "again.safetensors", metadata)
    again = load(tmp_path / "again.safetensors")
    for key, wanted in load_file(folder / "expected.safetensors").items():
        layer, twin = (m.get_submodule(key.removesuffix(".weight")) for m in (model, again))
        assert is_packed(layer.weight) and unwrap(layer.weight).nbytes < 1.2 * wanted.numel()
        if "embeddings" in key:
            x = torch.tensor([[3, 47, 3]])
            expected = wanted[x]
        else:
            x = torch.randn(4, wanted.shape[1])
            expected = torch.nn.functional.linear(x, wanted.float(), layer.bias)
        exact = any(word in folder.name for word in WEIGHT_ONLY) and "mixed" not in folder.name
        assert error(layer(x), expected) < (4e-3 if exact or key in ("output.weight", "tok_embeddings.weight") else 0.2)
        assert torch.equal(twin(x), layer(x))


@pytest.mark.parametrize(
    ("name", "layout", "weight_only"),
    [
        ("fouroversix_nvfp4_static_4", "nvfp4", False),
        ("torchao_nvfp4_w4a16", "nvfp4", True),
        ("ct_nvfp4", "nvfp4", False),
        ("ct_nvfp4a16", "nvfp4", True),
        ("torchao_mxfp8_w8a8", "mxfp8", False),
        ("ct_mxfp8", "mxfp8", True),
        ("torchao_int8_w8a8", "int8", False),
        ("ct_int8_w8a8", "int8", False),
        ("ct_fp8_tensor", "fp8", False),
        ("torchao_int8_w8a16", "torchao", False),
        ("ct_pack_int8_channel_sym", "grouped_int", False),
    ],
)
def test_layers_move_to_the_fast_layout_unless_that_would_round_their_input(name, layout, weight_only):
    weight = unwrap(load_prequantized(Reference(), DATA / "formats" / name).blocks[0].attn.qkv.weight)
    assert (weight.layout, bool(weight.settings.get("full_precision"))) == (layout, weight_only)


@pytest.mark.parametrize("folder", [f for f in FORMATS if (f / "config.json").exists()], ids=lambda f: f.name)
def test_without_its_config_a_reference_is_recovered_or_refused(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("config.json"))
    if folder.name == "ct_fp8_block":  # Its one row of blocks is partial.
        with pytest.raises(QuantError, match=r"blocks\.0\.attn\.qkv.*config\.json"):
            dict(iter_dequantized(tmp_path / "model"))
        return
    tensors = dict(iter_dequantized(tmp_path / "model"))
    for key, wanted in load_file(folder / "expected.safetensors").items():
        assert error(tensors[key].to(wanted.dtype), wanted) <= tolerance(folder)


@pytest.mark.parametrize("folder", [f for f in FORMATS if (f / "model.safetensors").exists()], ids=lambda f: f.name)
def test_no_scale_goes_unused_whatever_is_lost_or_renamed(folder, tmp_path):
    source, expected = open_source(folder), load_file(folder / "expected.safetensors")
    if (folder / "config.json").exists():
        shutil.copy(folder / "config.json", tmp_path)

    def outcome(tensors, metadata, prefix=""):
        save_file({prefix + key: value.clone() for key, value in tensors.items()}, tmp_path / "m.safetensors", metadata)
        try:
            decoded = dict(iter_dequantized(tmp_path / "m.safetensors"))
        except QuantError as refusal:
            assert "m.safetensors" in str(refusal) and (
                "blocks.0" in str(refusal) or "output" in str(refusal) or "tok_" in str(refusal)
            )
            return "refused"
        assert all(error(decoded[prefix + key], wanted) < 8e-3 for key, wanted in expected.items())
        return "recovered"

    assert outcome(source.tensors, source.metadata, "model.diffusion_model.") == "recovered"
    outcome(source.tensors, None)
    for key, tensor in source.tensors.items():
        if key.startswith("blocks.0.attn.qkv") and not key.endswith("bias"):
            others = {name: value for name, value in source.tensors.items() if name != key}
            outcome(others, source.metadata)
            # Under one scale, fewer rows of codes are a smaller layer, which only the model can refuse.
            if tensor.numel() > 16 and tensor.dtype != torch.uint8 and not key.endswith(("weight", "qdata")):
                assert outcome(others | {key: tensor[: len(tensor) // 2 + 1]}, source.metadata) == "refused", key
            if ("scale" in key or "absmax" in key or "SCB" in key) and tensor.is_floating_point():
                damaged = torch.full(tensor.shape, float("nan")).to(tensor.dtype)
                assert outcome(others | {key: damaged}, source.metadata) == "refused", key


@pytest.mark.parametrize(
    "name",
    [
        f.name
        for f in FORMATS
        if f.name.startswith(("bnb", "comfy", "torchao")) and f.name[-4:] not in ("rage", "data", "_fp8")
    ],
)
def test_writing_gives_the_librarys_own_keys_and_bytes(name):
    source = open_source(DATA / "formats" / name)
    written, _ = flatten(unflatten(source.tensors, source.metadata))
    assert written.keys() == source.tensors.keys()
    for key, wanted in source.tensors.items():
        if key.endswith(("comfy_quant", "__nf4", "__fp4")):
            assert json.loads(bytes(written[key].tolist())) == json.loads(bytes(wanted.tolist()))
        else:
            assert written[key].shape == wanted.shape
            assert torch.equal(written[key].flatten().view(torch.uint8), wanted.flatten().view(torch.uint8))


@pytest.mark.parametrize("method", METHODS)
def test_a_missing_or_cut_tensor_is_refused_by_layer(method):
    config = QuantizeConfig(method, target_modules=["blocks.1.down"])
    tensors, metadata = config.flatten_state_dict(config.quantize_model(Toy()).state_dict())
    large = [key for key in tensors if key.startswith("blocks.1.down") and tensors[key].numel() > 256]
    assert large
    for key in [key for key in large if not key.endswith(".zeros")]:
        for damaged in ({k: v for k, v in tensors.items() if k != key}, tensors | {key: tensors[key][:-3]}):
            with pytest.raises(QuantError, match=r"blocks\.1\.down"):
                unflatten(damaged, metadata)


def test_a_file_from_a_later_release_asks_for_an_update():
    with pytest.raises(QuantError, match=r"format version 2.*Update"):
        unflatten({}, {"quant_core": json.dumps({"format_version": 2})})


@pytest.mark.parametrize("header", ["", "[]", '{"format_version": "1"}', '{"format_version": 1, "layers": 3}'])
def test_a_damaged_header_is_refused(header):
    with pytest.raises(QuantError, match="damaged"):
        unflatten({}, {"quant_core": header})
