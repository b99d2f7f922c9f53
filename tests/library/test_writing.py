"""How files are written."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from toy import DATA, Toy

from quant_core import QuantizeConfig
from quant_core.checkpoints import files, state
from quant_core.cli import main


@pytest.mark.parametrize("method", ["comfy_kitchen_int8_w8a8", "bitsandbytes_nf4"])
def test_no_write_lands_beyond_the_end(tmp_path, method, monkeypatch):
    class Watched:
        def __init__(self, file):
            self.file, self.end = file, 0

        def __enter__(self):
            return self

        def __exit__(self, *error):
            self.file.close()

        def __getattr__(self, name):
            return getattr(self.file, name)

        def write(self, data):
            assert self.file.tell() == self.end
            self.end += self.file.write(data)

    tensors = {
        "odd": torch.randn(3),
        **QuantizeConfig(method).quantize_model(Toy()).state_dict(),
        "none": torch.ones(0),
    }
    real = Path.open
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda path, mode: Watched(real(path, mode)))
        files.write_file(tmp_path / "a.safetensors", tensors, {})
    written, expected = load_file(tmp_path / "a.safetensors"), state.flatten(tensors)[0]
    assert written.keys() == expected.keys() and all(torch.equal(written[key], expected[key]) for key in expected)


def test_stale_parts_are_removed_and_others_left(tmp_path):
    stale, live, other = tmp_path / f".{'0' * 32}.part", tmp_path / f".{'1' * 32}.part", tmp_path / "download.part"
    for path in (stale, live, other):
        path.touch()
    for path in (stale, other):
        os.utime(path, (0, 0))
    written = files.write_file(tmp_path / "a.safetensors", {"a": torch.ones(1)}, {})
    assert set(tmp_path.iterdir()) == {written, live, other}


@pytest.fixture
def source(tmp_path):
    save_file({f"blocks.{i}.a.weight": torch.randn(256, 256) for i in range(3)}, tmp_path / "in.safetensors")
    return tmp_path / "in.safetensors"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without a signal")
def test_sigterm_leaves_no_part(source):
    script = "import os, sys, quant_core.cli as c; os.fsync = lambda f: os.kill(os.getpid(), 15); c.main(sys.argv[1:])"
    command = [sys.executable, "-c", script, "quantize", source, source.with_name("out.safetensors")]
    assert subprocess.run(command, cwd=DATA.parent.parent, capture_output=True).returncode == -signal.SIGTERM
    assert list(source.parent.iterdir()) == [source]


@pytest.mark.parametrize("command", ["quantize", "dequantize"])
def test_a_source_that_is_overwritten_in_mid_run_gives_no_file(source, command, monkeypatch, capsys):
    def overwriting(file, tensor, real=files.write_tensor):
        with source.open("r+b") as other:
            other.seek(-40_000, os.SEEK_END)
            other.write(bytes(40_000))
        real(file, tensor)

    monkeypatch.setattr(files, "write_tensor", overwriting)
    assert main([command, str(source), str(source.with_name("out.safetensors"))]) == 1
    assert "changed" in capsys.readouterr().err and list(source.parent.iterdir()) == [source]
