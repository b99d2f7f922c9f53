"""A result lives in a mapped file, and is found again only for the same source, patches and settings."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import host
import loras
import pytest
import torch
from comfy_extras import nodes_model_advanced
from toy import MAIN_METHODS, METHODS

from quant_core import QuantError
from quant_core.store import weights as results

WRITTEN, FOUND = "written to", "reused from"


def report(model, *arguments, **inputs):
    return host.quantize_with_report(model, *arguments, **inputs)[1]


def calibrated(model, **inputs):
    output = host.run("Calibrate", model=model, **host.sampler_inputs(**inputs))
    return output[0], output.ui["text"][0]


def temp_files():
    return list(Path(host.folder_paths.get_temp_directory()).rglob("*.safetensors"))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.quick(MAIN_METHODS)
def test_a_repeat_gives_the_same_model_and_report_without_packing(flux, method, monkeypatch):
    model, first = host.quantize_with_report(flux, method)
    monkeypatch.delattr(host.pack_module("host.jobs.packing"), "run")
    again, second = host.quantize_with_report(host.load_stock("flux.safetensors"), method)
    assert second == first.replace(WRITTEN, FOUND) != first and torch.equal(host.sample(again), host.sample(model))


def test_every_difference_is_a_miss(flux):
    lora, calibration = loras.make(flux), host.calibrate(flux)
    edited = host.load_stock("flux.safetensors")
    with torch.inference_mode():
        edited.model.diffusion_model.single_blocks[0].linear1.weight[77, 5] += 1e-3
    sources = [
        flux,
        edited,
        *(loras.apply(flux, *how) for how in ((lora, 1), (lora, 0.5), (loras.make(flux, seed=1), 1))),
    ]
    settings = [{"options": {"convrot": False}}, {"exclude_modules": "qkv"}, {"calibration": calibration}]
    settings.append({"calibration": host.calibrate(flux, seed=9)})
    for outcome in (WRITTEN, FOUND):
        assert all(outcome in report(source) for source in sources)
        assert all(outcome in report(flux, **inputs) for inputs in settings)


def test_a_patch_that_cannot_be_identified_is_computed_again(flux, folder):
    key = "diffusion_model.single_blocks.0.linear1.weight"
    samples = []
    for factor in (1, 2):
        patched = flux.clone()
        patched.add_patches({(key, None, lambda delta, factor=factor: delta * factor): (flux.model.state_dict()[key],)})
        cache = host.run("DiskCache")[0]
        model, text = host.quantize_with_report(patched, cache=cache)
        assert WRITTEN in text and "not cached" in text
        samples.append(host.sample(model))
    assert not torch.equal(*samples)


def test_a_calibration_is_found_again_for_the_same_run_only(flux):
    def shifted(shift):
        return nodes_model_advanced.ModelSamplingAuraFlow().patch_aura(flux, shift)[0]

    first, _ = calibrated(flux)
    runs = [(flux, {"seed": 1}), (flux, {"steps": 3}), (flux, {"calibration": first}), (flux, {"statistics_gb": 0.005})]
    runs += [(flux, {"positive": host.conditioning(guidance=2.0)}), (shifted(2), {}), (shifted(3), {})]
    runs += [(loras.apply(flux, loras.make(flux)), {}), (host.quantize(flux), {})]
    for outcome in (WRITTEN, FOUND):
        assert [outcome in calibrated(model, **inputs)[1] for model, inputs in runs] == [True] * len(runs)
    again, text = calibrated(flux)
    assert FOUND in text and again.digest() == first.digest() and str(again) == str(first)
    wrapped = flux.clone()
    wrapped.set_model_unet_function_wrapper(lambda model, call: model(call["input"], call["timestep"], **call["c"]))
    assert all(WRITTEN in calibrated(wrapped)[1] for _ in range(2))


def test_with_the_cache_both_outlast_a_restart_and_an_update(flux, folder, monkeypatch):
    cache = host.run("DiskCache")[0]
    for outcome, version in (
        ("next start", "0.30"),
        ("loaded from", "0.30"),
        ("loaded from", "0.31"),
    ):
        monkeypatch.setattr("comfyui_version.__version__", version)
        source = host.load_stock("flux.safetensors")
        calibration, text = calibrated(source, cache=cache)
        assert outcome in text and outcome in report(source, calibration=calibration, cache=cache)
    assert not temp_files()


def test_without_room_on_the_disk_it_uses_ram_and_says_so(flux, monkeypatch):
    expected = host.sample(host.quantize(flux, calibration=host.calibrate(flux)))
    host.folder_paths.set_temp_directory(str(Path(host.folder_paths.get_temp_directory()) / "another"))
    monkeypatch.setattr("quant_core.store.folder.DISK_RESERVE", 10 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=(10 << 30) + 1000))
    calibration, text = calibrated(flux)
    model, summary = host.quantize_with_report(flux, calibration=calibration)
    assert "held in RAM" in text and "held in RAM" in summary and "10.00 GiB" in summary
    assert torch.equal(host.sample(model), expected) and not temp_files()


def test_the_temp_folder_keeps_to_its_limit(flux, monkeypatch):
    model = host.quantize(flux)
    expected = host.sample(model)
    monkeypatch.setattr(host.pack_module("host.files.store"), "TEMP_LIMIT", int(2.5 * temp_files()[0].stat().st_size))
    for size in (16, 64, 1024):
        host.quantize(flux, options={"convrot_groupsize": size})
    assert len(temp_files()) == 2 and torch.equal(host.sample(model), expected)


def test_a_source_that_is_overwritten_in_mid_run_is_refused_and_not_kept(flux, folder, monkeypatch):
    def overwriting(file, tensor, real=results.write_tensor):
        with (folder / "diffusion_models" / "flux.safetensors").open("r+b") as other:
            other.seek(-100_000, os.SEEK_END)
            other.write(bytes(100_000))
        real(file, tensor)

    monkeypatch.setattr(results, "write_tensor", overwriting)
    with pytest.raises(QuantError, match="changed"):
        host.run("LoadAndQuantize", model_name="flux.safetensors", method={"method": METHODS[0]})
    assert not temp_files() and not list(Path(host.folder_paths.get_temp_directory()).rglob("*.part"))


def test_a_job_may_evict_the_entry_that_its_source_came_from(flux, monkeypatch):
    source = host.run("DequantizeOnce", model=host.quantize(flux), dtype="auto")[0]
    monkeypatch.setattr(host.pack_module("host.files.store"), "TEMP_LIMIT", int(1.2 * temp_files()[0].stat().st_size))
    assert WRITTEN in report(source, options={"convrot": False}) and len(temp_files()) == 1


def test_a_result_that_windows_cannot_map_says_what_to_do(flux, monkeypatch):
    def refuse(path):
        raise OSError("The paging file is too small for this operation to complete. (os error 1455)")

    monkeypatch.setattr("comfy.utils.load_torch_file", refuse)
    with pytest.raises(QuantError, match="page file"):
        host.quantize(flux)
