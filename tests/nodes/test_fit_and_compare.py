"""Fit to Memory and Compare Models, in a real ComfyUI."""

import json
import re
from pathlib import Path

import families
import host
import latent_preview
import loras
import numpy as np
import pytest
import torch
from PIL import Image
from toy import error

from quant_core import QuantError

FOUR_BITS = "fouroversix_nvfp4"


def fit(calibration, size, **inputs):
    return host.run("FitToMemory", calibration=calibration, size_gb=size / 2**30, **inputs).result


def compare(reference, model, **inputs):
    return compared(reference, model, **inputs).result[:2]


def compared(reference, model, seed=3, **inputs):
    return host.run("CompareModels", reference=reference, model=model, **host.sampler_inputs(seed=seed, **inputs))


def percentages(report, heading):
    section = report.partition(heading)[2].partition("\n\n")[0]
    return {label: float(value) / 100 for label, value in re.findall(r"(\S+) +([\d.]+)%", section)}


def test_a_fitted_model_keeps_its_budget_improves_with_it_and_opens_in_stock(flux):
    calibration, expected = host.calibrate(flux, latent=(4, 16, 16, 16)), host.sample(flux)
    smallest, whole = host.quantize(flux, FOUR_BITS).model_size(), flux.model_size()
    with pytest.raises(QuantError, match=f"smallest.* {smallest / 2**20:.2f} MiB"):
        fit(calibration, smallest - 1)
    errors = []
    for share in (0, 0.15, 0.6, 1):
        budget = int(smallest + share * (whole - smallest))
        rules, report = fit(calibration, budget)
        model, outcome = host.quantize_with_report(flux, "bitsandbytes_nf4", rules=rules, calibration=calibration)
        assert 0.95 * budget < model.model_size() <= budget and "without this pack" in outcome
        assert f"Size: {model.model_size() / 2**20:.2f} MiB" in report
        errors.append(error(host.sample(model), expected))
    assert errors[0] > errors[1] > errors[2] > errors[3] == 0


def test_the_budget_holds_for_an_fp8_source_with_a_lora_and_rules(flux):
    source = loras.apply(host.load_stock("flux.safetensors", "fp8_e4m3fn"), loras.make(flux))
    given = host.rules(("img_mlp.0", "keep"), ("txt_in", "compressed_tensors_int8"))
    rules, report = fit(host.calibrate(source), 4 << 20, rules=given, stock_formats_only=False)
    model = host.quantize(source, rules=rules)
    assert 0.95 * (4 << 20) < model.model_size() <= 4 << 20 and "img_mlp\\.0" not in report


def test_rules_are_refused_for_a_model_that_they_would_leave_over_budget(flux):
    method = {"method": FOUR_BITS}
    narrow = host.load_stock("flux.safetensors", "fp8_e4m3fn")
    rules, _ = fit(host.calibrate(narrow), 4 << 20)
    with pytest.raises(QuantError, match=r"rules.* 4\.00 MiB"):
        host.run("LoadAndQuantize", model_name="flux.safetensors", method=method, rules=rules)
    int8_copy, budget = host.quantize(flux), host.quantize(flux, FOUR_BITS).model_size() + 500_000
    rules, _ = fit(host.calibrate(int8_copy), budget)
    model = host.run("LoadAndQuantize", model_name="flux.safetensors", method=method, rules=rules)[0]
    assert 0.95 * budget < model.model_size() <= budget
    with pytest.raises(QuantError, match="quantized already"):
        host.quantize(int8_copy, rules=rules)


def test_the_comparison_agrees_with_ksampler(flux):
    model = host.quantize(flux, rules=host.rules(("img_mlp.2", FOUR_BITS)))
    report, sheet = compare(flux, model, steps=3)
    form = flux.model.latent_format
    previewer = latent_preview.Latent2RGBPreviewer(form.latent_rgb_factors, form.latent_rgb_factors_bias)
    left, middle, right = sheet.chunk(3, dim=2)
    for picture, patcher in ((left, flux), (middle, model)):
        wanted = previewer.decode_latent_to_preview(form.process_in(host.sample(patcher, steps=3)))
        assert (picture[0] * 255 - torch.from_numpy(np.array(wanted))).abs().max() <= 1.01
    assert torch.allclose(right, ((left - middle).abs() * 8).clamp(max=1))
    assert f"PSNR: {-10 * (left - middle).square().mean().log10():.1f} dB" in report
    assert f"{model.model_size() / 2**20:.2f} MiB" in report and "per step" in report

    # One Euler step from pure noise ends on the first prediction.
    noise = torch.randn(1, 16, 8, 8, generator=torch.Generator().manual_seed(3))
    wanted, got = (noise - form.process_in(host.sample(patcher, steps=1)) for patcher in (flux, model))
    steps = percentages(report, "Prediction error")
    assert len(steps) == 3 and steps["1"] == pytest.approx(error(got, wanted), abs=1e-4)
    (worst, largest), (_, second) = list(percentages(report, "Worst layers").items())[:2]
    assert worst == "double_blocks.0.img_mlp.2" and 0.06 < largest < 0.12 and second < 0.02


def test_several_seeds_give_what_each_gives_alone_and_their_figures_as_data(flux):
    model = host.quantize(flux, FOUR_BITS)
    output, alone = compared(flux, model, seeds=2), [compared(flux.clone(), model, seed=seed) for seed in (3, 4)]
    figures, single = json.loads(output[2]), [json.loads(each[2]) for each in alone]
    assert torch.equal(output[1], torch.cat([each[1] for each in alone]))
    left, middle, _ = output[1].chunk(3, dim=2)
    psnrs = (-10 * (left - middle).square().mean((1, 2, 3)).log10()).tolist()
    assert figures["seeds"] == [{"seed": 3 + index, "psnr": pytest.approx(psnrs[index])} for index in range(2)]
    errors = [each["steps"][0]["error"] for each in single]
    assert figures["steps"][0]["error"] == pytest.approx(np.sqrt(np.mean(np.square(errors))))
    assert figures["model"]["size"] == model.model_size() and figures["layers"] == single[0]["layers"]
    pair = json.loads(output.ui["quant_core_report"][0])["pairs"][1]
    for name, picture in (("reference", left[1]), ("model", middle[1])):
        with Image.open(Path(host.folder_paths.get_temp_directory(), pair[name]["filename"])) as shown:
            assert (torch.from_numpy(np.array(shown)) - 255 * picture).abs().max() <= 0.51


def test_only_a_reference_or_settings_that_have_changed_are_sampled_again(flux):
    int8, narrow, calls = host.quantize(flux), host.quantize(flux, FOUR_BITS), []
    styled, wanted = loras.apply(flux, loras.make(flux)), compared(flux.clone(), narrow)

    def steps_of_the_reference(reference=flux, model=int8, **inputs):
        calls.clear()
        with flux.model.diffusion_model.img_in.register_forward_hook(lambda *_: calls.append(1)):
            outputs.append(compared(reference, model, **inputs))
        return len(calls)

    outputs = []
    assert [steps_of_the_reference(), steps_of_the_reference(model=narrow)] == [2, 0]
    assert torch.equal(outputs[1][1], wanted[1])
    assert json.loads(outputs[1][2])["layers"] == json.loads(wanted[2])["layers"]
    assert [steps_of_the_reference(seeds=2), steps_of_the_reference(seed=9)] == [2, 2]
    assert steps_of_the_reference(seed=9, positive=host.conditioning(guidance=2.0)) == 2
    assert [steps_of_the_reference(steps=3), steps_of_the_reference(styled, steps=3)] == [3, 3]


@pytest.mark.parametrize("sampler", ["euler_ancestral", "heun"])
def test_a_model_equals_itself(flux, sampler):
    report, sheet = compare(flux, flux, sampler_name=sampler, cfg=2.0)
    assert "the same" in report and "No layer" in report
    assert set(percentages(report, "Prediction error").values()) == {0} and not sheet[:, :, 16:].any()


def test_video_frames_and_offloading(folder):
    wan = families.FAMILIES["wan"]
    source = host.load_stock(families.write(wan, folder / "diffusion_models" / "wan.safetensors"))
    model = host.quantize(source, FOUR_BITS)
    with host.resident(0.3):
        report, sheet = compare(source, model, latent=wan.latent, positive=host.conditioning(wan.context))
    assert sheet.shape == (2, 8, 24, 3) and len(percentages(report, "Worst layers")) == 10


def test_with_a_vae(flux):
    vae = families.small_vae()
    report, sheet = compare(flux, host.quantize(flux), vae=vae)
    with torch.inference_mode():
        assert torch.equal(sheet[:, :, :64], host.stock.VAEDecode().decode(vae, {"samples": host.sample(flux)})[0])
    assert sheet.shape == (1, 64, 192, 3) and "No VAE" not in report


def test_unlike_models_are_refused_and_cancel_leaves_no_hook(flux, folder):
    deeper = host.load_stock(families.write(families.flux(depth=2), folder / "diffusion_models" / "b.safetensors"))
    with pytest.raises(QuantError, match="different layers"):
        compare(flux, deeper)
    layer = flux.model.diffusion_model.img_in
    cancel = layer.register_forward_hook(lambda *_: host.management.interrupt_current_processing(True))
    with cancel, pytest.raises(host.management.InterruptProcessingException):
        compare(flux, flux)
    assert not any(module._forward_hooks for module in flux.model.modules()) and not flux.wrappers
