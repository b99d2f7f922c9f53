"""Reading takes little memory, and small files that declare much are refused before they take any."""

import gc
import io
import struct
import tracemalloc
import zipfile

import gguf
import numpy as np
import producers
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor
from safetensors.torch import save_file

from quant_core import QuantError, iter_dequantized, load_prequantized

LARGE = 32 << 20


class Buffer:
    def __reduce__(self):
        return bytearray, (LARGE,)


def saved(content, **options):
    file = io.BytesIO()
    torch.save(content, file, **options)
    return file.getvalue()


def deflated():
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(saved({}))) as source, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name) + bytes(LARGE * name.endswith("data.pkl")))
    return file.getvalue()


def overlapping_gguf():
    entries = [struct.pack("<Q3sIQIQ", 3, b"%03d" % number, 1, 1 << 15, 2, 0) for number in range(100)]
    return b"GGUF" + struct.pack("<IQQ", 3, 100, 0) + b"".join(entries) + bytes(32 + 18 * 1024)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: saved({"a": Buffer()}), "more than tensors"),
        (lambda: saved({"a": Buffer()}, _use_new_zipfile_serialization=False), "more than tensors"),
        (deflated, "ZIP archive"),
        (lambda: saved(dict.fromkeys(map(str, range(100)), torch.ones(256, 256))), "declare"),
        (overlapping_gguf, "declare"),
    ],
    ids=["bytearray", "bytearray, old format", "deflated", "views", "overlap"],
)
def test_a_file_that_would_expand(make, message, tmp_path):
    (tmp_path / "m.pth").write_bytes(make())
    with pytest.raises(QuantError, match=rf"m\.pth.*{message}"):
        dict(iter_dequantized(tmp_path / "m.pth"))


@pytest.mark.parametrize("zipped", [True, False])
def test_tied_weights_and_parameters_are_within_the_limits(zipped, tmp_path):
    table = torch.nn.Parameter(torch.randn(256, 256).bfloat16())
    table.note = {"tied"}
    (tmp_path / "m.pth").write_bytes(saved(dict.fromkeys("abc", table), _use_new_zipfile_serialization=zipped))
    assert [torch.equal(value, table) for _, value in iter_dequantized(tmp_path / "m.pth")] == [True] * 3


def test_an_empty_tensor_cannot_declare_long_sides(tmp_path):
    save_file({"a.weight": torch.empty(1 << 30, 0)}, tmp_path / "m.safetensors")
    with pytest.raises(QuantError, match=r"a\.weight.*limits"):
        dict(iter_dequantized(tmp_path / "m.safetensors"))


def test_ggufs_arrays_take_no_memory_for_each_item(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "flux")
    writer.add_token_scores([0.5] * 50_000)
    writer.add_tensor("a", np.ones(4, np.float32))
    producers.finish_gguf(writer)
    tracemalloc.start()
    try:
        assert dict(iter_dequantized(tmp_path / "m.gguf"))["a"].sum() == 4
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


def test_a_moved_weight_is_freed_once_the_model_has_its_copy(tmp_path):
    weights = {f"{number}.weight": torch.randn(128, 256) for number in range(8)}
    save_file(producers.fouroversix(weights)[0], tmp_path / "m.safetensors")
    alive = []

    class Watched(torch.nn.Module):
        def get_submodule(self, target):
            if not alive:  # The first call comes when every weight has been copied.
                alive.append(count_packed())
            return super().get_submodule(target)

    def count_packed():
        gc.collect()
        return sum(issubclass(type(value), QuantizedTensor) for value in gc.get_objects())

    model, before = producers.module_of(weights), count_packed()
    model.__class__ = Watched
    load_prequantized(model, tmp_path / "m.safetensors")
    assert len(weights) <= alive[0] - before <= len(weights) + 1
