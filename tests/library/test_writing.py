"""How files are written, and the cache that several processes share."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from toy import DATA, Toy

from quant_core import QuantError, QuantizeConfig
from quant_core.checkpoints import files, state
from quant_core.checkpoints.cache import Cache
from quant_core.checkpoints.identity import key_for, tensor_digest
from quant_core.cli import main

KEYS = [key_for(number) for number in range(3)]


def thousand_bytes(path):
    path.write_bytes(bytes(1000))
    return {"made": True}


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
    assert "changed while it was being read" in capsys.readouterr().err and list(source.parent.iterdir()) == [source]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_a_digest_sees_one_changed_value_and_two_swapped_rows(dtype):
    weight = torch.randn(300, 333)
    changed, swapped = weight.clone(), weight[[*range(100), 101, 100, *range(102, 300)]]
    changed[123, 45] += 1
    digests = [
        tensor_digest(tensor.to(dtype)) for tensor in (weight, changed, swapped, -weight, weight.t(), weight.clone())
    ]
    assert len(set(digests)) == 5 and digests[0] == digests[-1]


def test_processes_that_want_one_entry_make_it_once(tmp_path):
    script = f"""
import pathlib, sys, time
from quant_core.checkpoints.cache import Cache
folder = pathlib.Path(sys.argv[1])
(folder / sys.argv[2]).touch()
while not all((folder / name).exists() for name in "ab"):
    time.sleep(0.01)
def write(path):
    time.sleep(1)
    path.write_bytes(b"x")
    return sys.argv[2]
cache = Cache(folder / "cache", 100)
with cache.locked("{KEYS[0]}"):
    print((cache.find("{KEYS[0]}") or cache.add("{KEYS[0]}", 1, write))[1])
"""
    options = {"cwd": DATA.parent.parent, "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen([sys.executable, "-c", script, tmp_path, name], **options) for name in "ab"]
    makers = {child.communicate()[0].strip() for child in children}
    assert len(makers) == 1 and Cache(tmp_path / "cache", 100).find(KEYS[0])[1] in makers


def test_a_locked_entry_is_not_damaged_and_a_mapped_one_is_in_use(tmp_path, monkeypatch):
    cache = Cache(tmp_path, 1500)
    with cache.locked(KEYS[0]):
        path, _ = cache.add(KEYS[0], 1000, thousand_bytes)

    def as_on_windows(name):
        real = getattr(Path, name)

        def refuse(self, *args, **kwargs):
            if self == path:
                raise PermissionError(13, "Permission denied", str(path))
            return real(self, *args, **kwargs)

        return refuse

    with monkeypatch.context() as patch, pytest.raises(QuantError, match="in use by another program"):
        patch.setattr(Path, "open", as_on_windows("open"))
        cache.find(KEYS[0])
    with monkeypatch.context() as patch, pytest.raises(QuantError, match="in use by loaded models") as refusal:
        patch.setattr(Path, "unlink", as_on_windows("unlink"))
        cache.add(KEYS[1], 1000, thousand_bytes)
    assert "size_gb" not in str(refusal.value) and cache.find(KEYS[0]) == (path, {"made": True})


def test_the_reserve_is_kept_by_evicting_or_else_by_refusing(tmp_path, monkeypatch):
    def usage(folder):
        return SimpleNamespace(free=12_500 - 1000 * len(list(tmp_path.glob("*.safetensors"))))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    cache = Cache(tmp_path, 1 << 30, reserve=10_000)
    for key in KEYS:
        with cache.locked(key):
            cache.add(key, 1000, thousand_bytes)
    with pytest.raises(QuantError, match="must stay"):
        cache.add(key_for("large"), 3000, thousand_bytes)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2 and cache.find(KEYS[-1])
