import json
import re

import dev
import psutil
import pytest
from devtools.demo import demo
from PIL import Image


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("*/*") if "__pycache__" not in path.parts}


def test_demo_compares_saves_and_reloads_in_a_real_server(environment, tmp_path, capsys):
    output = tmp_path / "out put"
    host_before = files_of(environment.host)
    children_before = set(psutil.Process().children(recursive=True))

    assert demo(environment, dev.build_parser().parse_args(["demo", "--cpu", "--output", str(output)])) == 0

    row = r"(?m)^(int8|4-bit|auto) .*\((\d+)%\) .* m?s +([\d.]+) dB +equal$"
    figures = {label: (int(share), float(psnr)) for label, share, psnr in re.findall(row, capsys.readouterr().out)}
    assert figures["4-bit"][0] < figures["int8"][0] < 60
    assert figures["int8"][1] > figures["4-bit"][1] > 15
    assert figures["auto"][1] > figures["4-bit"][1] + 2 and figures["auto"][0] <= figures["4-bit"][0]
    with Image.open(output / "comparison.png") as sheet:
        assert sheet.width > 4 * 384
    assert json.loads((output / "4-bit.json").read_text())["model"]["inputs"]["method"] == "comfy_kitchen_nvfp4"
    assert "comfy_kitchen_int8_w8a8" in (output / "int8.txt").read_text(encoding="utf-8")
    assert set(psutil.Process().children(recursive=True)) <= children_before
    assert [path.name for path in environment.home.iterdir()] == ["models"]
    assert files_of(environment.host) == host_before


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("--model missing.safetensors", "no file missing.safetensors"),
        ("--model a.gguf", ".safetensors"),
        ("--vae a.safetensors", "Give --model"),
        ("--size 0", "Give --model"),
        ("--prompt house,cat", "'cat'"),
        ("--steps 0", "1 or more"),
        ("--output a.gguf", "a folder"),
        ("--model a.safetensors --prompt cat", "--clip"),
        ("--model a.safetensors --size 100", "multiple of 16"),
        ("--model a.safetensors --clip a.safetensors", "--clip-type"),
        ("--model a.safetensors" + " --clip a.safetensors" * 3, "one or two"),
    ],
)
def test_bad_options_fail_before_any_set_up(arguments, remedy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # Were the options accepted, this would stop the command before it installed anything.
    monkeypatch.setenv("COMFYUI_ROOT", str(tmp_path))
    (tmp_path / "a.safetensors").touch()
    (tmp_path / "a.gguf").touch()

    assert dev.main(["demo", *arguments.split()]) == 1
    assert remedy in capsys.readouterr().err
