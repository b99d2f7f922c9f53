"""Folders as they are after a download by hand, a copy from another system, or years of use."""

import json
import shutil
import unicodedata

import producers
import pytest
import torch
from safetensors.torch import load_file, save_file
from toy import DATA

from quant_core import QuantError, iter_dequantized
from quant_core.sources import list_models, open_source
from quant_core.sources.folders import files_of

FORMATS = DATA / "formats"
BLOCK_FP8 = FORMATS / "ct_fp8_block"


def same(source, reference):
    got, wanted = dict(iter_dequantized(source)), dict(iter_dequantized(reference))
    return got.keys() == wanted.keys() and all(torch.equal(got[key], wanted[key]) for key in got)


def test_numbered_shards_without_their_index(tmp_path):
    reference, folder = FORMATS / "ct_pack_int4_group_asym_sharded", tmp_path / "m"
    shutil.copytree(reference, folder, ignore=shutil.ignore_patterns("expected.*", "*.index.json"))
    first, second = sorted(folder.glob("*.safetensors"))
    assert same(folder, reference) and same(second, reference) and list(list_models(tmp_path)) == [first]
    assert set(files_of(first)) == {first, second, folder / "config.json"}
    second.unlink()
    with pytest.raises(QuantError, match=f"shard {second.name} is missing"):
        dict(iter_dequantized(first))


@pytest.mark.parametrize("name", ["m.sft.index.json", "m.safetensors.index.fp16.json", "M.SAFETENSORS.INDEX.JSON"])
def test_names_as_other_systems_spell_them(name, tmp_path):
    folder = tmp_path / "m"
    index = producers.write_shards(folder, load_file(BLOCK_FP8 / "model.safetensors"))
    (folder / name).write_text(index.read_text().replace("part-", "./pärt-"), "utf-8")
    index.unlink()
    for shard in list(folder.glob("part-*")):
        shard.rename(folder / unicodedata.normalize("NFD", shard.name.replace("part", "pärt").upper()))
    shutil.copy(BLOCK_FP8 / "config.json", folder / "Config.JSON")
    for file in list(folder.iterdir()):
        (folder / f"._{file.name}").write_bytes(b"\0\5\26\7")
    assert same(folder, BLOCK_FP8) and same(next(folder.glob("P*")), BLOCK_FP8)
    assert list(list_models(tmp_path)) == [folder]


def test_each_shard_may_list_its_own_layers_in_its_header(tmp_path):
    reference = open_source(FORMATS / "comfy_header_metadata")
    layers = json.loads(reference.metadata["_quantization_metadata"])["layers"]
    for number, (layer, marker) in enumerate(layers.items(), start=1):
        save_file(
            {key: value.clone() for key, value in reference.tensors.items() if key.startswith(layer)},
            tmp_path / f"m-{number:05}-of-00002.safetensors",
            {"_quantization_metadata": json.dumps({"layers": {layer: marker}})},
        )
    got, wanted = dict(iter_dequantized(tmp_path)), dict(iter_dequantized(FORMATS / "comfy_header_metadata"))
    assert all(torch.equal(got[f"{layer}.weight"], wanted[f"{layer}.weight"]) for layer in layers)


@pytest.mark.parametrize("name", ["comfy_nvfp4", "comfy_header_metadata", "bnb_int8", "torchao_int8_w8a8", "gguf_q4_0"])
def test_another_models_broken_config_is_ignored(name, tmp_path):
    path = shutil.copy(next((FORMATS / name).glob("model.*")), tmp_path)
    (tmp_path / "config.json").write_text("<html>")
    assert same(path, FORMATS / name)


def test_links_that_loop_are_not_followed(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "m.gguf").touch()
    try:
        (tmp_path / "a" / "up").symlink_to(tmp_path, target_is_directory=True)
    except OSError:
        pytest.skip("needs the right to make links")
    assert list(list_models(tmp_path)) == [tmp_path / "a" / "m.gguf"]
