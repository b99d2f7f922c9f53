"""Files as users have them, and as failed downloads leave them."""

import json
import shutil
import struct

import producers
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from toy import DATA, Reference

from quant_core import QuantError, iter_dequantized, load_prequantized
from quant_core.sources import list_models
from quant_core.tensor import is_packed

FORMATS = DATA / "formats"
NF4 = FORMATS / "bnb_nf4" / "model.safetensors"


def same(source, reference):
    got, wanted = dict(iter_dequantized(source)), dict(iter_dequantized(reference))
    return got.keys() == wanted.keys() and all(torch.equal(got[key], wanted[key]) for key in got)


@pytest.mark.parametrize("name", ["m.sft", "M.SAFETENSORS", "模型 v1 (é).safetensors", "misnamed.gguf"])
def test_any_name(name, tmp_path):
    shutil.copy(NF4, tmp_path / name)
    assert same(str(tmp_path / name), NF4) and same(tmp_path, NF4) and list(list_models(tmp_path)) == [tmp_path / name]


def test_a_state_dict_and_a_pth():
    assert same(load_file(NF4), NF4)
    assert same(FORMATS / "executorch_8da4w" / "model.pth", FORMATS / "executorch_8da4w" / "model.safetensors")


def test_squeezed_and_strided_executorch_tensors(tmp_path):
    tensors = load_file(FORMATS / "executorch_8da4w" / "model.safetensors")
    odd = {key: value.t().contiguous().t().squeeze() if value.ndim == 2 else value for key, value in tensors.items()}
    torch.save({"model": odd}, tmp_path / "m.pth")
    assert same(tmp_path / "m.pth", tensors)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards_by_their_folder_their_index_or_one_of_them(encoding, tmp_path):
    reference, folder = FORMATS / "ct_fp8_block", tmp_path / "my model"
    index = producers.write_shards(folder, load_file(reference / "model.safetensors"), encoding)
    (folder / "config.json").write_text((reference / "config.json").read_text(), encoding, newline="\r\n")
    assert all(same(path, reference) for path in (folder, index, folder / "part-1.safetensors"))
    assert list(list_models(tmp_path)) == [folder]


@pytest.mark.parametrize(
    ("shard", "message"),
    [("gone.safetensors", r"gone\.safetensors.*missing")]
    + [(name, "outside") for name in ("../o.safetensors", "..\\o.safetensors", "/o.safetensors", "C:o")],
)
def test_a_bad_index(shard, message, tmp_path):
    shutil.copy(NF4, tmp_path / "o.safetensors")
    index = producers.write_shards(tmp_path / "model", load_file(NF4))
    index.write_text(json.dumps({"weight_map": {"norm.weight": shard}}))
    with pytest.raises(QuantError, match=message):
        dict(iter_dequantized(index.parent))


def safetensors_with(header):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


GGUF = (FORMATS / "gguf_q4_0" / "model.gguf").read_bytes()
EMPTY = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"abc", "cut off"),
        (NF4.read_bytes()[:100], "cut off"),
        (NF4.read_bytes()[:-1], "cut off"),
        (GGUF[:100], "cut off"),
        (GGUF[:-2000], "cut off"),
        ((FORMATS / "executorch_8da4w" / "model.pth").read_bytes()[:-100], "cut off"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>Sign in</html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "LFS pointer"),
        (b"just some text, long enough", "not a safetensors"),
        (struct.pack("<Q", 1 << 40) + b"{}", "limit"),
        (safetensors_with({"a": EMPTY | {"shape": [0, 1 << 40]}}), "limit"),
        (safetensors_with({f"{number}": EMPTY for number in range(200_001)}), "limit.*200000"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 50, 0), "limit"),
        (b"GGUF" + struct.pack("<IQQQsIIQ", 3, 0, 1, 1, b"a", 9, 0, 1 << 60), "limit"),
        (safetensors_with({"__metadata__": {"quant_core": '{"format_version": 2}'}}), "Update"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model(content, message, tmp_path):
    (tmp_path / "m.safetensors").write_bytes(content)
    with pytest.raises(QuantError, match=rf"m\.safetensors.*{message}"):
        dict(iter_dequantized(tmp_path / "m.safetensors"))


def test_a_pickle_never_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"a": Payload()}, tmp_path / "m.pth")
    with pytest.raises(QuantError, match="run code"):
        dict(iter_dequantized(tmp_path / "m.pth"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["a.qweight", "a.wscales"], "Nunchaku"),
        (["a.qweight", "a.qzeros", "a.scales"], "GPTQ or AWQ"),
        (["a.weight._data"], "optimum-quanto"),
        (["a.weight", "a.weight_scale", "a.weight_scale_2"], "Model Optimizer"),
        (["a.lora_up.weight"], "a LoRA"),
        (["a.processor.qkv_lora1.down.weight"], "a LoRA"),
        (["a.q_proj.scales", "a.q_proj.biases"], "MLX"),
        (["decoder.conv_in.weight"], "a VAE"),
        (["decoder.1.weight"], "a VAE"),
    ],
)
def test_what_was_picked_by_mistake_is_named(keys, message, tmp_path):
    save_file({key: torch.ones(2, 2) for key in keys}, tmp_path / "m.safetensors")
    with pytest.raises(QuantError, match=rf"m\.safetensors.*{message}"):
        load_prequantized(Reference(), tmp_path / "m.safetensors")


@pytest.mark.parametrize("change", ["wider", "extra"])
def test_a_model_that_does_not_fit_is_left_alone(change):
    model = Reference()
    if change == "wider":
        model.blocks[0].mlp.fc = nn.Linear(256, 64, bias=False)
    else:
        model.other = nn.Linear(2, 2)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(QuantError, match={"wider": r"mlp\.fc", "extra": "lacks other"}[change]):
        load_prequantized(model, NF4)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_plain_fp8_under_a_prefix_stays_small(tmp_path):
    weight = torch.randn(8, 16).to(torch.float8_e5m2)
    save_file({"model.diffusion_model.0.weight": weight}, tmp_path / "m.safetensors")
    model = load_prequantized(nn.Sequential(nn.Linear(16, 8, bias=False)), tmp_path / "m.safetensors")
    (tmp_path / "m.safetensors").write_bytes(b"")  # The model does not depend on the file.
    assert is_packed(model[0].weight) and torch.equal(model(torch.eye(16)), weight.float().T)
