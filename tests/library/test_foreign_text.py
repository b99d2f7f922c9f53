"""Text from a file: what is private is not passed on, and no name steers the terminal."""

import json
import logging

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import quant_core
from quant_core import QuantError
from quant_core.checkpoints.metadata import carried_over
from quant_core.cli import main

GRAPH = json.dumps({"6": {"class_type": "CLIPTextEncode", "inputs": {"text": "Jane at home"}}})
PRIVATE = {
    "prompt": GRAPH,
    "workflow": json.dumps({"nodes": [{"widgets_values": ["Jane at home"]}]}),
    "comment": GRAPH,
    "parameters": "Jane at home",
    "info": "Jane at home\nNegative prompt: blurry",
    "ss_dataset_dirs": json.dumps({"10_Jane": {"n_repeats": 10}}),
    "ss_tag_frequency": json.dumps({"img": {"Jane": 3}}),
    "ss_output_name": "Jane",
    "ot_config": json.dumps({"concepts": [{"name": "Jane"}]}),
    "sd_merge_models": json.dumps({"a": {"name": "Jane.safetensors"}}),
    "samplePrompts": "Jane at home",
    "output_dir": "Jane",
    "quantize.imatrix.file": "/home/Jane/imatrix.dat",
    "base": r"C:\Users\Mary Jane\base.safetensors",
    "share": r"\\nas\Jane\base.safetensors",
    "relative": r"models\Jane\base.safetensors",
    "home": "~/Jane/base.safetensors",
    "nested": "[" * 5000 + '"Jane"' + "]" * 5000,
}
PUBLIC = {
    "modelspec.architecture": "stable-diffusion-xl-v1-base/lora",
    "modelspec.trigger_phrase": "ohwx",
    "modelspec.date": "2025/01/31",
    "license": "Use and/or copy it: see https://example.com/legal/terms.\nNo warranty / no liability.",
    "base_model": "black-forest-labs/FLUX.1-dev",
    "ss_base_model_version": "flux1",
    "model_config": '{"caption_channels":3840, "max_prompt_length": 256, "norm": null, "axes": [16, "a"]}',
}
MIXED = {
    "config": json.dumps({"transformer": {"_name_or_path": "Jane", "num_layers": 2, "vae": "D:/Jane/vae"}}),
    "modelspec.description": "A fine-tune of /Users/Mary Jane/base\nGood at foxes.",
}


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(arguments) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return run


def write_quantized(run, name="layer"):
    save_file({f"blocks.0.{name}.weight": torch.randn(256, 256)}, "float.safetensors")
    return run("quantize", "float.safetensors", "in.safetensors", "--method", "nvfp4", "--layers")


def rewrite(path, entries):
    tensors = {key: value.clone() for key, value in load_file("in.safetensors").items()}
    save_file(tensors, path, metadata_of("in.safetensors") | entries)


@pytest.mark.parametrize(
    "command",
    ["quantize --requantize", "dequantize", "convert --dialect comfyui", "convert --dialect compressed-tensors"],
)
def test_every_command_keeps_what_describes_the_model_and_nothing_private(run, command):
    write_quantized(run)
    rewrite("source.safetensors", PRIVATE | PUBLIC | MIXED)
    run(*command.split(), "source.safetensors", "out.safetensors")
    metadata = metadata_of("out.safetensors")
    assert "Jane" not in json.dumps(metadata) and PUBLIC.items() <= metadata.items()
    assert json.loads(metadata["config"]) == {"transformer": {"num_layers": 2}}
    assert metadata["modelspec.description"].endswith("Good at foxes.")


def test_a_hash_of_the_source_is_not_passed_on():
    assert carried_over({"modelspec.hash_sha256": "0x12", "sshs_model_hash": "34"}) == {}


@pytest.mark.parametrize("control", ["\n", "\r", "\x1b[2J", "\x9b", "\u2028", "\u202e"])
def test_a_name_stays_on_its_line(run, control, caplog):
    name = f"first{control}second"
    texts = [write_quantized(run, name), run("inspect", "in.safetensors"), run("inspect", name, status=1)]
    with pytest.raises(QuantError) as refusal:
        quant_core.load_prequantized(nn.Linear(2, 2), f"{name}.safetensors")
    save_file({"weight": torch.ones(2, 2), name: torch.ones(1)}, "spare.safetensors")
    with caplog.at_level(logging.WARNING):
        quant_core.load_prequantized(nn.Linear(2, 2, bias=False), "spare.safetensors")
    for text in (*texts, str(refusal.value), *caplog.messages):
        assert "second" in text and name not in text


@pytest.mark.parametrize("value", ["NaN", "1e999", '{"name": -Infinity}', "[" * 400 + "]" * 400], ids=len)
def test_inspect_prints_strict_json(run, value):
    write_quantized(run)
    header = metadata_of("in.safetensors")["quant_core"].removesuffix("}")
    rewrite("odd.safetensors", {"quant_core": f'{header}, "source": {value}, "calibrated": {value}}}'})
    data = json.loads(run("inspect", "odd.safetensors", "--json"), parse_constant=pytest.fail)
    assert len(data["layers"]) == 1 and "source" not in data


@pytest.mark.parametrize("header", ["[" * 200_000, '{"format_version": 2, "layers": [{"layer": []}]}', "3"], ids=len)
def test_a_calibration_with_an_odd_header_is_called_damaged(header, tmp_path):
    save_file({"x": torch.ones(1)}, tmp_path / "odd.safetensors", {"quant_core_calibration": header})
    with pytest.raises(QuantError, match="damaged"):
        quant_core.load_calibration(tmp_path / "odd.safetensors")
