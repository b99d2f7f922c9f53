import json
import subprocess
import sys

import producers
import pytest
import torch
from safetensors.torch import load_file, save_file
from toy import DATA, FORMATS, error

from quant_core import QUANT_METHODS, iter_dequantized
from quant_core.cli import main

each_reference = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
NF4 = DATA / "formats" / "bnb_nf4"


def run(*arguments):
    return main([str(argument) for argument in arguments])


def test_it_runs_as_a_module():
    command = [sys.executable, "-m", "quant_core", "methods"]
    output = subprocess.run(command, cwd=DATA.parent.parent, check=True, capture_output=True, text=True).stdout
    assert all(name in output for name in QUANT_METHODS)


@each_reference
def test_inspect_reads_only_headers_and_markers(folder, capsys, monkeypatch):
    def from_buffer(data, count, **others):
        assert count < 300
        return original(data, count=count, **others)

    original = torch.frombuffer
    monkeypatch.setattr(torch, "frombuffer", from_buffer)
    assert run("inspect", folder) == 0
    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("blocks.0.attn.qkv"))
    assert "96 x 256" in line and 4 <= float(line.split()[-2]) < 9.5


@each_reference
def test_dequantize(folder, tmp_path):
    assert run("dequantize", folder, tmp_path / "out.safetensors") == 0
    written, expected = load_file(tmp_path / "out.safetensors"), dict(iter_dequantized(folder))
    assert written.keys() == expected.keys() and all(torch.equal(written[key], expected[key]) for key in expected)


@each_reference
def test_convert_to_comfyui_is_lossless_or_refused(folder, tmp_path, capsys):
    fits = any(word in folder.name for word in ("comfy", "nvfp4", "mxfp", "w8a8", "bnb_int8", "fp8_tensor"))
    assert run("convert", folder, tmp_path / "out.safetensors", "--dialect", "comfyui") == (0 if fits else 1)
    if not fits:
        assert "without loss" in capsys.readouterr().err and not list(tmp_path.iterdir())
        return
    assert "blocks.0.attn.qkv.comfy_quant" in load_file(tmp_path / "out.safetensors")
    written = dict(iter_dequantized(tmp_path / "out.safetensors"))
    assert all(error(written[key], value) < 2e-7 for key, value in iter_dequantized(folder))


@each_reference
def test_convert_to_compressed_tensors_is_lossless_or_refused(folder, tmp_path):
    fits = not any(word in folder.name for word in ("nf4", "bnb_fp4", "convrot", "kitchen_int8", "q5_1"))
    assert run("convert", folder, tmp_path / "out", "--dialect", "compressed-tensors") == (0 if fits else 1)
    if not fits:
        assert not list(tmp_path.iterdir())
        return
    expected, written = dict(iter_dequantized(folder)), dict(iter_dequantized(tmp_path / "out"))
    assert all(error(written[key], value) < 2e-7 for key, value in expected.items())
    if not folder.name.endswith(("gidx", "e5m2")):  # The library has dropped the one, and never had the other.
        config = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
        shapes = {key: value.shape for key, value in expected.items() if value.ndim == 2}
        theirs = producers.read_with_compressed_tensors(
            load_file(tmp_path / "out" / "model.safetensors"), config, shapes
        )
        assert all(error(theirs[key], expected[key]) < 6e-3 for key in shapes)


def test_nothing_is_overwritten_without_force_and_the_input_never(tmp_path, capsys):
    path = tmp_path / "out.safetensors"
    path.write_bytes(b"mine")
    assert run("dequantize", NF4, path) == 1 and "--force" in capsys.readouterr().err and path.read_bytes() == b"mine"
    assert run("dequantize", NF4, path, "--force", "--dtype", "bfloat16") == 0
    assert load_file(path)["blocks.0.mlp.fc.weight"].dtype == torch.bfloat16
    for source in (path, tmp_path):
        assert run("dequantize", source, path, "--force") == 1 and "the input" in capsys.readouterr().err


def test_an_error_is_one_line_without_terminal_codes(tmp_path, capsys):
    assert run("inspect", tmp_path / "a\x1b[2Jb") == 1
    assert capsys.readouterr().err.startswith(r"error: a\x1b[2Jb ")


@pytest.mark.parametrize("command", ["quantize", "dequantize"])
@pytest.mark.parametrize("given", ["", "model.safetensors.index.json", "model-00001-of-00002.safetensors"])
@pytest.mark.parametrize("detour", ["", "new/.."])
def test_no_shard_of_the_input_is_replaced(tmp_path, capsys, command, given, detour):
    names = {f"blocks.{index}.a.weight": f"model-0000{index}-of-00002.safetensors" for index in (1, 2)}
    for key, name in names.items():
        save_file({key: torch.randn(256, 256)}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name in names.values():
        assert main([command, str(tmp_path / given), str(tmp_path / detour / name), "--force"]) == 1
        assert "the input" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("name", ["out.gguf", "out.ckpt", "out"])
def test_an_output_is_named_as_what_it_is(tmp_path, capsys, name):
    save_file({"blocks.0.a.weight": torch.randn(256, 256)}, tmp_path / "in.safetensors")
    assert main(["quantize", str(tmp_path / "in.safetensors"), str(tmp_path / name)]) == 1
    assert "ends in .safetensors" in capsys.readouterr().err and not (tmp_path / name).exists()
