"""Publish Quantized Set, in a real ComfyUI."""

import hashlib
import json
import shutil
from types import SimpleNamespace

import auto
import families
import host
import loras
import pytest
import torch
import yaml
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from toy import error

from quant_core import QuantError
from quant_core.planning import Rule

NAMES = [f"set-{label}.safetensors" for label in ("int8", "6.5bit", "4.5bit")]
QUICK = {"effort": "quick", "latent_image": {"samples": torch.zeros(1, 16, 8, 8)}, "sigmas": torch.tensor([1, 0.5, 0])}


@pytest.fixture
def source(folder):
    path = folder / "diffusion_models" / "source.safetensors"
    families.write(auto.family(), path)
    graph = json.dumps({"1": {"class_type": "CLIPTextEncode", "inputs": {"text": "my secret words"}}})
    save_file({k: v.clone() for k, v in load_file(path).items()}, path, {"prompt": graph, "license": "Apache 2.0"})
    return path


@pytest.fixture
def flux(source):
    return host.load_stock(source.name)


@pytest.fixture
def clip(folder):
    return auto.load_clip(auto.write_clip(folder))


@pytest.fixture
def published(folder):
    return folder / "diffusion_models" / "set"


@pytest.fixture
def work(monkeypatch):
    """The names of Auto Quantize's long stages, as they run."""
    flow, done = host.pack_module("host.jobs.auto.flow"), []
    for name in ("_calibrate", "_quantize"):
        real = getattr(flow, name)
        monkeypatch.setattr(flow, name, lambda *args, name=name, real=real: done.append(name) or real(*args))
    return done


def publish(model, clip, name="set", **inputs):
    return host.run("Publish", model=model, clip=clip, name=name, **QUICK | inputs).ui["text"][0]


def header(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["quant_core"])


def card_in(folder, name="README.md"):
    _, front, body = (folder / name).read_text("utf-8").split("---\n", 2)
    return yaml.safe_load(front), body


def states(folder):
    return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.iterdir()}


@pytest.mark.ci
def test_one_calibration_gives_three_files_that_the_card_describes(flux, clip, source, published, folder, kept, work):
    publish(flux, clip, vae=families.small_vae(), base_model="https://huggingface.co/some/model")
    assert work == ["_calibrate", "_quantize", "_quantize", "_quantize"]
    assert len(list(kept.glob("*.safetensors"))) == 1  # The calibration. The files are not kept twice.
    (sheet,) = published.glob("*.jpg")
    assert {path.name for path in published.iterdir()} == {*NAMES, "README.md", sheet.name}
    front, body = card_in(published)
    assert (front["base_model"], front["base_model_relation"], front["license"]) == (
        "some/model",
        "quantized",
        "apache-2.0",
    )
    assert hashlib.sha256(source.read_bytes()).hexdigest() in body and f"({sheet.name})" in body

    claimed, real = [], []
    for name, bits, oldest in zip(NAMES, (8, 6.5, 4.5), ("0.30", "0.38", "0.31"), strict=True):
        path, model = published / name, host.load_prequantized(f"set/{name}")
        weights = [
            weight
            for weight in model.model.state_dict().values()
            if hasattr(weight, "dequantize") and type(weight) is not torch.Tensor
        ]
        assert 8 * sum(w.nbytes for w in weights) / sum(w.numel() for w in weights) == pytest.approx(bits, abs=0.2)
        assert "guard" not in header(path)
        cells = next(line for line in body.splitlines() if name in line).split(" | ")
        assert cells[1] == f"{path.stat().st_size / 2**20:.2f} MiB" and cells[5].endswith(oldest)
        claimed.append(float(cells[4].rstrip("%")))
        real.append(auto.distance(model, flux, clip))
    assert claimed == sorted(set(claimed)) and real == sorted(real)
    assert auto.distance(host.load_stock(f"set/{NAMES[0]}"), flux, clip) < 2 * real[0]
    with Image.open(sheet) as picture:
        assert picture.height > 3 * 64 and len(picture.getcolors(1 << 24)) > 1000
    for _, content in states(published).values():
        assert b"secret" not in content and folder.name.encode() not in content


@pytest.mark.slow
def test_an_older_stock_loader_stops_at_a_format_that_it_lacks(flux, clip):
    publish(flux, clip, sizes="4.5")
    if host.pack_module("host.detection").has_format_of(Rule("comfy_kitchen_int4_w4a8")):
        assert auto.distance(host.load_stock(f"set/{NAMES[2]}"), flux, clip) < 0.2
    else:
        with pytest.raises(Exception, match="asym_w4a8_int8"):
            host.load_stock(f"set/{NAMES[2]}")


def test_it_resumes_after_cancel_and_overwrites_nothing(flux, clip, published, work, monkeypatch):
    flow = host.pack_module("host.jobs.publish.flow")
    with monkeypatch.context() as patch, pytest.raises(host.management.InterruptProcessingException):
        patch.setattr(flow, "announce", lambda text: host.management.interrupt_current_processing(NAMES[2] in text))
        publish(flux, clip, sizes="int8 4.5")
    first = states(published)
    assert list(first) == NAMES[:1]
    work.clear()
    publish(flux, clip, sizes="int8 4.5")
    whole = states(published)
    assert work == [] and whole.keys() == {NAMES[0], NAMES[2], "README.md"} and whole.items() >= first.items()
    publish(flux, clip, sizes="int8 4.5")
    assert states(published) == whole

    assert "README-2.md" in publish(flux, clip, sizes="int8 4.5", license="My Own Terms v1")
    assert card_in(published, "README-2.md")[0]["license_name"] == "my-own-terms-v1"
    with pytest.raises(QuantError, match="another model"):
        publish(loras.apply(flux, loras.make(flux)), clip, sizes="6.5")
    assert states(published).items() > whole.items() and work == []


@pytest.mark.slow
def test_a_lora_is_in_the_file_and_an_fp8_source_becomes_int8(source, clip, published):
    plain = host.load_stock(source.name, "fp8_e4m3fn")
    patched = loras.apply(host.load_stock(source.name), loras.make(plain))
    publish(plain, clip, sizes="8")
    assert {layer["method"] for layer in header(published / NAMES[0])["layers"].values()} == {"comfy_kitchen_int8_w8a8"}
    publish(patched, clip, name="styled", sizes="8")
    got, wanted, without = (
        host.sample(each, positive=auto.encoded(clip))
        for each in (host.load_stock("styled/styled-int8.safetensors"), patched, host.load_stock(source.name))
    )
    assert error(got, wanted) < 0.5 * error(without, wanted) and "merged" in card_in(published.with_name("styled"))[1]


@pytest.mark.slow
def test_a_model_that_is_larger_than_ram_is_calibrated_on_a_copy(folder, clip, published, monkeypatch):
    path = folder / "diffusion_models" / "deep.safetensors"
    model = host.load_prequantized(families.write(auto.family(depth=8), path))
    auto.with_free_ram(monkeypatch, int(0.8 * model.model_size()))
    assert "too large" in publish(model, clip, sizes="4.5", vae=families.small_vae())
    assert auto.distance(host.load_prequantized(f"set/{NAMES[2]}"), model, clip) < 0.2


@pytest.mark.slow
def test_an_int8_source_gives_a_set_and_no_figure_for_the_file_that_is_unchanged(flux, clip, published, work):
    publish(host.load_prequantized(host.save(host.quantize(flux))), clip, sizes="8, 5.5")
    rows = [line.split(" | ") for line in card_in(published)[1].splitlines() if ".safetensors]" in line]
    assert [float(row[2]) for row in rows] == pytest.approx([8, 5.5], abs=0.2) and work.count("_calibrate") == 1
    assert ["%" in row[4] for row in rows] == [False, True]


@pytest.mark.slow
def test_it_calibrates_once_even_if_no_cache_has_room(flux, clip, work, monkeypatch):
    monkeypatch.setattr("quant_core.store.folder.DISK_RESERVE", 1 << 60)
    publish(flux, clip, sizes="8, 4.5")
    assert work == ["_calibrate", "_quantize", "_quantize"]


def test_a_name_stays_text(flux, clip, folder):
    publish(flux, clip, name="../<img src=x> [a](b)\n---\n%year% | é", sizes="8", license="x\nbase_model: y")
    (made,) = (path for path in (folder / "diffusion_models").iterdir() if path.is_dir())
    front, body = card_in(made)
    assert made.name == "img-src-x-a-b-----year-é" and "base_model" not in front
    assert body.strip().splitlines()[0] == r"# ../&lt;img src=x&gt; \[a\]\(b\) --- %year% \| é"


@pytest.mark.parametrize(
    "inputs",
    [{"name": " ../"}, {"name": "nul"}, {"name": "n" * 300}, {"sizes": ""}, {"sizes": "3.5"}, {"base_model": "C:/a b"}],
)
def test_bad_input_is_refused_by_its_name_before_any_work(flux, clip, inputs, work):
    with pytest.raises(QuantError, match=next(iter(inputs))):
        publish(flux, clip, **inputs)
    assert work == []


def test_a_full_disk_and_a_coarse_source_are_refused_before_any_work(flux, clip, source, published, work, monkeypatch):
    with pytest.raises(QuantError, match="8 bits"):
        publish(host.quantize(flux, "comfy_kitchen_int4_w4a8"), clip)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=source.stat().st_size))
    with pytest.raises(QuantError, match="disk"):
        publish(flux, clip)
    assert work == [] and not published.exists()
