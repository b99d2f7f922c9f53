"""The store: what it serves, what it evicts, and what it leaves alone."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from toy import DATA

from quant_core import QuantError
from quant_core.store import digests, folder
from quant_core.store.folder import Store

GIB = 1 << 30


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "DISK_RESERVE", 0)
    Store(tmp_path).set_limit(3500)
    return Store(tmp_path)


def put(store, key, size=1000, seconds=1, workflow=(), evicted=None, write=None):
    def zeros(path):
        path.write_bytes(bytes(size))
        return {"of": key}

    evicted = [] if evicted is None else evicted
    return store.put(key, key, size, write or zeros, time.time() - seconds, workflow, evicted)


def keys(store):
    return sorted(entry.key for entry in store.entries())


def with_disk(monkeypatch, store, size):
    def usage(path):
        return SimpleNamespace(free=size - sum(file.stat().st_size for file in store.folder.glob("*.safetensors")))

    monkeypatch.setattr(shutil, "disk_usage", usage)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_a_digest_sees_one_changed_value_and_two_swapped_rows(dtype):
    weight = torch.randn(300, 333)
    changed, swapped = weight.clone(), weight[[*range(100), 101, 100, *range(102, 300)]]
    changed[123, 45] += 1
    tensors = (weight, changed, swapped, -weight, weight.t(), weight.clone())
    found = [digests.tensor_digest(tensor.to(dtype)) for tensor in tensors]
    assert len(set(found)) == 5 and found[0] == found[-1]


def test_the_cheapest_entry_goes_first_and_is_named(store):
    names = {key: put(store, key, seconds=seconds).name for key, seconds in (("a", 900), ("b", 5), ("c", 60))}
    put(store, "d", evicted=(evicted := []))
    assert keys(store) == ["a", "c", "d"] and evicted == [(names["b"], 1000)]


def test_no_more_is_evicted_than_is_needed(store):
    put(store, "small", 400, seconds=1), put(store, "large", 3000, seconds=2)
    put(store, "new", 2000)
    assert keys(store) == ["new", "small"]


def test_models_used_in_turn_past_the_limit_still_hit(store):
    hits = 0
    for key in "abcd" * 3:
        hits += store.find(key) is not None or not put(store, key, seconds=ord(key))
    assert hits == 4


def test_what_is_held_or_awaited_by_the_workflow_is_never_evicted(store):
    held, awaited = put(store, "held", 1500), put(store, "awaited", 1500)
    awaited.node = "encoder node"
    awaited.save()
    del awaited
    with pytest.raises(QuantError, match="limit"):
        put(store, "new", workflow={"encoder node"})
    with pytest.raises(QuantError, match="in use"):
        store.remove(held)
    assert keys(store) == ["awaited", "held"]
    put(store, "new")
    assert keys(store) == ["held", "new"]


def test_work_that_fails_evicts_nothing(store):
    def fail(path):
        raise QuantError("another model")

    put(store, "a", 3000)
    with pytest.raises(QuantError, match="another model"):
        put(store, "b", write=fail)
    assert store.find("a")


def test_the_limit_lives_with_the_folder_and_a_look_up_evicts_nothing(store):
    put(store, "a"), put(store, "b")
    Store(store.folder).set_limit(10)
    assert store.limit() == 10 and store.find("a") and keys(store) == ["a", "b"]


@pytest.mark.parametrize(("free", "limit"), [(1000, 500), (100, 64), (30, 20)])
def test_the_default_limit_suits_the_disk(tmp_path, monkeypatch, free, limit):
    monkeypatch.setattr(folder, "DISK_RESERVE", 10 * GIB)
    with_disk(monkeypatch, Store(tmp_path), free * GIB)
    assert Store(tmp_path / "not made yet").limit() == limit * GIB


def test_the_disks_reserve_is_kept_and_a_hopeless_entry_evicts_nothing(store, monkeypatch):
    store.set_limit(GIB)
    monkeypatch.setattr(folder, "DISK_RESERVE", 1000)
    with_disk(monkeypatch, store, 3100)
    for seconds, key in enumerate("abc"):
        put(store, key, seconds=seconds)
    with pytest.raises(QuantError, match="disk"):
        put(store, "large", 3000)
    assert keys(store) == ["b", "c"]


def test_only_its_own_files_are_deleted_and_those_of_release_0_1_are(store):
    users = [store.folder / name for name in (f"{'a' * 40}.safetensors", f"{'b' * 40}.safetensors", "mine.safetensors")]
    old = store.folder / f"{'c' * 40}.safetensors"
    for path in (*users, old):
        path.write_bytes(bytes(5000))
    users[1].with_suffix(".json").write_text('{"name": "my model"}')
    old.with_suffix(".json").write_text(json.dumps({"check": "0" * 40, "notes": None}))
    put(store, "a", evicted=(evicted := []))
    assert all(path.exists() for path in users) and evicted == [(old.stem, 5000)]
    assert not list(store.folder.glob("c*"))


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
@pytest.mark.parametrize(
    "name", ["a.safetensors", f"{'a' * 40}.safetensors", "a.qc-01234567.json", "a.qc-01234567.safetensors"]
)
def test_a_dangling_link_stops_nothing(store, name):
    (store.folder / name).symlink_to(store.folder / "gone")
    assert put(store, "a").name == store.find("a").name


def test_a_few_damaged_bytes_are_noticed_and_a_sound_entry_is_read_once(store):
    store.set_limit(GIB)
    path = put(store, "a", 8 << 20).path
    digests._digest_of_version.cache_clear()  # A restart.
    assert store.find("a") and store.find("a") and digests._digest_of_version.cache_info().misses == 1
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(70_000)
        file.write(b"damage")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    digests._digest_of_version.cache_clear()
    assert store.find("a") is None
    put(store, "a")
    assert not path.exists()


def test_a_label_stays_a_name_inside_the_folder(store):
    entry = put(store, "../<b>:\n" + "x" * 300 + " 4.5 bits")
    assert entry.path.parent == store.folder and "x_4.5_bits" in entry.name and len(entry.name) < 80


def test_a_file_that_another_program_has_locked_is_not_taken_for_damaged(store, monkeypatch):
    def refuse(self, *args, real=Path.open, **kwargs):
        if self.suffix == ".safetensors":
            raise PermissionError(13, "Permission denied", str(self))
        return real(self, *args, **kwargs)

    put(store, "a")
    digests._digest_of_version.cache_clear()
    with monkeypatch.context() as patch, pytest.raises(QuantError, match="Permission denied") as refusal:
        patch.setattr(Path, "open", refuse)
        store.find("a")
    assert store.find("a") and str(store.folder) not in str(refusal.value)


def test_two_processes_make_an_entry_once_and_hold_it_until_they_end(store):
    script = """
import pathlib, sys, time
from quant_core.store import folder
folder.DISK_RESERVE = 0
store = folder.Store(pathlib.Path(sys.argv[1]))
print("ready", flush=True), input()
def write(path):
    time.sleep(1)
    path.write_bytes(bytes(3000))
    return {"by": sys.argv[2]}
with store.locked("a"):
    entry = store.find("a") or store.put("a", "a", 3000, write, time.time(), (), [])
print(entry.notes["by"], flush=True), input()
"""
    options = {"cwd": DATA.parent.parent, "stdout": subprocess.PIPE, "stdin": subprocess.PIPE, "text": True}
    children = [subprocess.Popen([sys.executable, "-c", script, store.folder, name], **options) for name in "xy"]
    try:
        assert [child.stdout.readline() for child in children] == ["ready\n"] * 2
        for child in children:
            print(file=child.stdin, flush=True)
        assert {child.stdout.readline() for child in children} in ({"x\n"}, {"y\n"})
        with pytest.raises(QuantError, match="limit"):
            put(store, "b")
    finally:
        for child in children:
            child.kill(), child.communicate()
    put(store, "b")
    assert keys(store) == ["b"]
