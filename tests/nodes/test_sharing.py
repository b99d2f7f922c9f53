"""What the nodes put into files that others will open."""

import json
from dataclasses import replace

import encoders
import families
import host
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor
from encoders import ENCODERS
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from toy import RUNGS, error

from quant_core import QuantError, load_calibration


def saved_calibration(calibration, folder):
    ui = host.run("SaveCalibration", calibration=calibration).ui
    return folder / "calibrations" / ui["files"][0]["filename"]


def small_encoder(name, folder, monkeypatch):
    encoder = ENCODERS[name]
    file = encoder.write(encoder.tensors(monkeypatch), folder / "clip" / "float.safetensors")
    return encoders.load_stock([file], encoder.type)


def test_a_diffusion_models_file_is_whole_only_where_no_prompt_arrives(flux, folder):
    whole = host.calibrate(flux, latent=(1, 16, 32, 32))
    saved = load_calibration(saved_calibration(whole, folder))
    exact = {
        name
        for name, record in saved.layers.items()
        if record.inputs and torch.equal(record.inputs.covariance, whole.layers[name].inputs.covariance)
    }
    picture = {name for name in saved.layers if name.startswith(("img_in", "final_layer.linear"))}
    picture |= {name for name in saved.layers if "img_attn" in name or "img_mlp" in name}
    assert exact == picture == {name for name, record in saved.layers.items() if record.tokens is not None}
    assert not any(record.inputs for name, record in saved.layers.items() if "txt" in name or "vector_in" in name)
    expected = host.sample(flux)
    plain, got = (error(host.sample(host.quantize(flux, RUNGS[4], calibration=c)), expected) for c in (None, saved))
    assert got < plain


def test_a_prompt_as_long_as_the_picture_is_not_taken_for_it(flux):
    calibration = host.calibrate(flux, latent=(1, 16, 4, 8), measure_effect=False)
    assert not any(record.is_public for record in calibration.layers.values())


def test_an_encoders_file_does_not_depend_on_the_users_prompts(folder, monkeypatch):
    clip = small_encoder("t5_base", folder, monkeypatch)
    clip.set_tokenizer_option("t5base_min_length", 1)
    tokenize = clip.tokenize  # The small table has few rows.
    clip.tokenize = lambda text: {k: [[(t % 300, w) for t, w in row] for row in v] for k, v in tokenize(text).items()}
    made = [host.run("CalibrateTextEncoder", clip=clip, prompts=text)[0] for text in ("Jane at home", "a red fox")]
    assert made[0].digest() != made[1].digest()
    first, second = (saved_calibration(calibration, folder) for calibration in made)
    assert first.read_bytes() == second.read_bytes()
    assert all(record.inputs for record in load_calibration(first).layers.values() if record.rows is not None)


def test_a_saved_model_has_none_of_a_trainers_records(folder):
    path = folder / "diffusion_models" / "trained.safetensors"
    name = families.write(families.flux(), path, ss_dataset_dirs='{"10_Jane": {}}', license="mine")
    with safe_open(path.with_name(host.save(host.quantize(host.load_stock(name)))), "pt") as file:
        assert "Jane" not in json.dumps(file.metadata()) and file.metadata()["license"] == "mine"


@pytest.mark.parametrize("key", ["double_blocks.0.img_attn.qkv.bias", "final_layer.linear.weight"])
def test_a_nan_in_a_tensor_that_stays_in_float_is_reported(flux, folder, key):
    tensors = load_file(folder / "diffusion_models" / "flux.safetensors")
    tensors[key].view(-1)[3] = torch.nan
    save_file(tensors, folder / "diffusion_models" / "nan.safetensors")
    inputs = {"model_name": "nan.safetensors", "method": {"method": RUNGS[4]}}
    for report in (
        host.quantize_with_report(host.load_stock("nan.safetensors"))[1],
        host.run("LoadAndQuantize", **inputs)[1],
    ):
        assert any("NaN" in line and key in line for line in report.splitlines())
    assert "NaN" not in host.quantize_with_report(flux)[1]


@pytest.mark.parametrize("name", [name for name in ENCODERS if name != "jina"])  # Load CLIP cannot open it alone.
@pytest.mark.quick("clip_l")
def test_the_layers_that_stock_formats_only_allows_open_in_load_clip(name, folder, monkeypatch):
    source = small_encoder(name, folder, monkeypatch)
    records = host.pack_module("host.jobs.survey").survey(source.patcher).blank_calibration().layers
    misread = [layer for layer, record in records.items() if record.needs_own_loader]
    if len(misread) == len(records):
        assert "without this pack" not in encoders.quantize(source)[1]
        with pytest.raises(QuantError, match="stock_formats_only"):
            host.run("AutoQuantizeTextEncoder", clip=source, stock_formats_only=True)
        return
    for method in ("comfy_kitchen_int8_w8a8", "fouroversix_nvfp4"):
        clip = encoders.quantize(source, method, exclude_modules="\n".join(misread))[0]
        opened = encoders.load_stock(encoders.save(clip), ENCODERS[name].type)
        assert error(encoders.run(opened), encoders.run(clip)) < 0.2


def test_with_stock_formats_only_a_pair_of_encoders_opens_in_load_clip(folder, monkeypatch):
    names = [
        ENCODERS[n].write(ENCODERS[n].tensors(monkeypatch), folder / "clip" / f"{n}.safetensors")
        for n in ("clip_l", "llama3")
    ]
    source = encoders.load_stock(names, "hunyuan_video")
    blank = host.pack_module("host.jobs.survey").survey(source.patcher).blank_calibration()
    measured = {n: replace(r, sensitivity=1.0, probes=1) for n, r in blank.layers.items()}
    calibration = replace(blank, layers=measured)
    size = (blank.size - sum(r.size for n, r in measured.items() if n.startswith("llama")) // 2) / 2**30
    rules = host.run("FitToMemory", calibration=calibration, size_gb=size)[0]
    clip = encoders.quantize(source, rules=rules)[0]
    opened = encoders.load_stock(encoders.save(clip), "hunyuan_video").cond_stage_model
    quantized = {key.split(".")[0] for key, weight in opened.named_parameters() if isinstance(weight, QuantizedTensor)}
    assert quantized == {"llama"}
