"""A user gets the file and the layers that they asked for, or is told."""

import os
import re
import shutil
import time

import auto
import families
import host
import loras
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from quant_core import QuantError

W4A8 = "comfy_kitchen_int4_w4a8"


def node(name):
    return host.stock.NODE_CLASS_MAPPINGS[f"QuantCore{name}"]


def choices(name):
    return next(iter(node(name).INPUT_TYPES()["required"].values()))[1]["options"]


@pytest.fixture
def models(folder, monkeypatch):
    """A models folder that is listed before the output folder, as in ComfyUI."""
    models = folder.with_name(f"{folder.name} models")
    for kind in ("diffusion_models", "calibrations"):
        (models / kind).mkdir(parents=True)
    host.folder_paths.folder_names_and_paths["diffusion_models"][0].insert(0, str(models / "diffusion_models"))
    monkeypatch.setattr(host.folder_paths, "models_dir", str(models))
    return models


def test_a_moved_file_hides_no_new_one_and_two_of_one_name_are_both_listed(flux, folder, models):
    small, saved = host.quantize(flux, W4A8), folder / "diffusion_models"
    first = host.save(host.quantize(flux))
    shutil.move(saved / first, models / "diffusion_models")
    second = host.save(small)
    assert second == "saved_00002_.safetensors" and host.load_prequantized(second).model_size() == small.model_size()
    (saved / second).rename(saved / first)
    plain, other = (name for name in choices("LoadPrequantized") if name.endswith(first))
    assert plain == first and host.load_prequantized(plain).model_size() > small.model_size()
    assert host.load_prequantized(other).model_size() == small.model_size()

    calibration = host.calibrate(flux, measure_effect=False)
    first = host.run("SaveCalibration", calibration=calibration).ui["files"][0]["filename"]
    shutil.move(folder / "calibrations" / first, models / "calibrations")
    assert "_00002_" in host.run("SaveCalibration", calibration=calibration).ui["files"][0]["filename"]
    shutil.copy(models / "calibrations" / first, folder / "calibrations")
    assert len(choices("LoadCalibration")) == 3


@pytest.mark.parametrize(
    ("loader", "widget", "place"),
    [
        ("LoadPrequantized", "model_name", "diffusion_models"),
        ("LoadAndQuantize", "model_name", "diffusion_models"),
        ("LoadPrequantizedTextEncoder", "clip_name2", "clip"),
        ("LoadCalibration", "calibration_name", "calibrations"),
    ],
)
@pytest.mark.parametrize("name", ["a.safetensors", None], ids=["chosen", "from another node"])
def test_every_loader_notices_a_replaced_or_deleted_file(loader, widget, place, name, folder):
    def fingerprint():
        return node(loader).fingerprint_inputs(**{widget: name})

    (path := folder / place / "a.safetensors").parent.mkdir(exist_ok=True)
    path.write_bytes(b"first")
    seen, before = [fingerprint()], path.stat()
    assert fingerprint() == seen[0]
    path.with_name("new").write_bytes(b"other")
    os.utime(path.with_name("new"), ns=(before.st_atime_ns, before.st_mtime_ns))
    path.with_name("new").replace(path)
    seen.append(fingerprint())
    path.write_bytes(b"x")
    seen.append(fingerprint())
    path.unlink()
    assert len({*seen, fingerprint()}) == 4


def test_a_plain_prefix_is_listed_by_the_right_loader_and_the_panel_says_where_to_move_it(flux, folder):
    clip = host.run("QuantizeTextEncoder", clip=auto.load_clip(auto.write_clip(folder)), method={"method": W4A8})[0]
    model = host.quantize(flux)
    text = host.run("SaveQuantized", model=model, filename_prefix="flux_4bit").ui["text"][0]
    host.run("SaveQuantizedTextEncoder", clip=clip, filename_prefix="mine/text")
    host.run("SaveCalibration", calibration=host.calibrate(flux, measure_effect=False), filename_prefix="noted")
    assert "Press R" in text and "models/diffusion_models" in text
    for loader, name in (
        ("Prequantized", "flux_4bit"),
        ("PrequantizedTextEncoder", "mine/text"),
        ("Calibration", "noted"),
    ):
        assert [n for n in choices(f"Load{loader}") if "output" in n] == [f"output/{name}_00001_.safetensors"]
    assert torch.equal(host.sample(host.load_prequantized("output/flux_4bit_00001_.safetensors")), host.sample(model))
    assert "move it" not in host.run("SaveQuantized", model=model).ui["text"][0]


def test_dates_and_dots_in_a_prefix(flux):
    model = host.quantize(flux)
    saved = host.run("SaveQuantized", model=model, filename_prefix="%date:yyyy-MM-dd%/a..b_%date:yy.M%").ui
    now = time.localtime()
    assert saved["files"][0]["subfolder"] == time.strftime("%Y-%m-%d") and "one dot" in saved["text"][0]
    assert saved["files"][0]["filename"] == f"a.b_{now.tm_year % 100}.{now.tm_mon}_00001_.safetensors"
    with pytest.raises(QuantError, match="':'"):
        host.save(model, "%date:hh:mm%")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_float_layers_are_saved_in_the_type_of_their_source(dtype, folder):
    name = families.write(families.flux(), folder / "diffusion_models" / "a.safetensors", dtype)
    for source in (host.load_stock(name), host.load_prequantized(name)):
        model, report = host.quantize_with_report(source, target_modules="img_attn.proj")
        saved = folder / "diffusion_models" / host.save(model)
        assert saved.stat().st_size < (saved.parent / name).stat().st_size
        with safe_open(saved, "pt") as file:
            assert file.get_tensor("single_blocks.0.linear1.weight").dtype == dtype
        assert ("widened" in report) == (dtype != torch.float32)
        assert torch.equal(host.sample(host.load_prequantized(saved.name)), host.sample(model))


def test_a_model_that_is_mostly_quantized_is_not_said_to_be_widened(flux):
    assert "widened" not in host.quantize_with_report(host.quantize(flux), W4A8)[1]


@pytest.mark.parametrize("source", ["LoRA before", "LoRA after", "fp8"])
def test_no_matrix_is_saved_in_float32_that_the_source_had_narrower(source, flux, folder):
    lora, few = loras.make(flux, size=0.3), {"target_modules": "img_attn.proj"}
    if source == "fp8":
        path = folder / "diffusion_models" / "a.safetensors"
        save_file({k: v.to(torch.float8_e4m3fn) for k, v in load_file(path.with_stem("flux")).items()}, path)
        flux = host.load_stock(path.name)
    model = host.quantize(loras.apply(flux, lora) if source == "LoRA before" else flux, **few)
    model = loras.apply(model, lora) if source == "LoRA after" else model
    saved = folder / "diffusion_models" / host.save(model)
    assert load_file(saved)["single_blocks.0.linear1.weight"].dtype.itemsize <= 2
    torch.testing.assert_close(host.sample(host.load_prequantized(saved.name)), host.sample(model), atol=0.05, rtol=0)


def test_an_exclusion_wins_over_rules_and_plans(flux):
    report = host.quantize_with_report(flux, rules=host.rules(("single_blocks", W4A8)), exclude_modules="linear1")[1]
    assert re.search(r"linear1 +float: excluded", report) and re.search(rf"linear2 +{W4A8}", report)
    size, calibration = host.quantize(flux).model_size(), host.calibrate(flux)
    rules = host.run("FitToMemory", calibration=calibration, size_gb=size / 2**30)[0]
    model, report = host.quantize_with_report(flux, rules=rules, exclude_modules="linear1")
    assert model.model_size() > size and "Warning: exclude_modules" in report

    rules, report = host.run("FitToMemory", calibration=calibration, size_gb=1.0).result
    assert "fits" in report.splitlines()[0]
    assert re.match("Result: Nothing .* fits", host.quantize_with_report(flux, rules=rules)[1])


def test_quantizing_twice_says_so_first(flux):
    first = host.quantize_with_report(host.quantize(flux), W4A8)[1].splitlines()[0]
    assert "Nothing" in first and "Dequantize Once" in first


def test_each_node_that_changes_little_gives_a_way_that_is_open_to_it(flux, folder):
    most = host.quantize(flux, W4A8, exclude_modules="linear1")
    for model, way in ((host.quantize(flux), "size_gb"), (most, "float model")):
        assert way in auto.run(model).text.splitlines()[0]
    clip = auto.load_clip(auto.write_clip(folder))
    for _ in range(2):
        clip, report = host.run("QuantizeTextEncoder", clip=clip, method={"method": W4A8}).result
    assert "Auto Quantize Text Encoder" in report.splitlines()[0] and "Dequantize Once" not in report.splitlines()[0]


def test_every_suggested_size_can_be_typed(flux):
    for name, widget, call in (
        ("FitToMemory", "size_gb", lambda gib: host.run("FitToMemory", calibration=host.calibrate(flux), size_gb=gib)),
        ("Calibrate", "statistics_gb", lambda gib: host.calibrate(flux, statistics_gb=gib)),
    ):
        with pytest.raises(QuantError) as refusal:
            call(0.0001)
        suggested = re.search(rf"{widget} of (\d+(?:\.\d+)?)", str(refusal.value))[1]
        types = node(name).INPUT_TYPES()
        assert (
            len(suggested.partition(".")[2]) <= 3
            and (types["required"] | types["optional"])[widget][1]["step"] == 0.001
        )
        call(float(suggested))
