"""The calibration nodes, in a real ComfyUI."""

import comfy.sd
import families
import host
import loras
import pytest
import torch
from huggingface_hub import hf_hub_download
from toy import error

from quant_core import QuantError

FOUR_BITS = "fouroversix_nvfp4"


def covariances(calibration):
    return {name: record.inputs.covariance for name, record in calibration.layers.items() if record.inputs}


def is_untouched(patcher):
    hooked = [m for m in patcher.model.modules() if m._forward_pre_hooks or m._forward_hooks or "forward" in vars(m)]
    return not hooked and not host.management.in_training


@pytest.mark.parametrize("method", [FOUR_BITS, "comfy_kitchen_int4_w4a4"])
def test_a_calibrated_model_is_closer_and_opens_in_stock_comfyui(flux, method):
    expected = host.sample(flux)
    calibration = host.calibrate(flux, latent=(4, 16, 16, 16))
    assert is_untouched(flux) and torch.equal(host.sample(flux), expected)
    model, report = host.quantize_with_report(flux, method, calibration=calibration)
    plain = host.quantize(flux, method)
    assert " 13 calibrated\n" in report and model.model_size() == plain.model_size()
    assert error(host.sample(model), expected) < 0.9 * error(host.sample(plain), expected)
    assert error(host.sample(host.load_stock(host.save(model))), host.sample(model)) < 0.02


@pytest.mark.parametrize("name", ["flux", "flux2", "wan", "sd3", "ltx"])
def test_every_layer_that_runs_is_measured(name, folder):
    family = families.FAMILIES[name]
    model = host.load_stock(families.write(family, folder / "diffusion_models" / "model.safetensors"))
    extra = {"attention_mask": torch.ones(1, 8, dtype=torch.long)} if name == "ltx" else {}
    positive = host.conditioning(family.context, family.pooled, **extra)
    calibration = host.calibrate(model, latent=family.latent, positive=positive, steps=5)
    seen = [record for record in calibration.layers.values() if record.inputs]
    assert not calibration.warnings and len(seen) > 10
    assert [record.layer.name for record in seen if record.probes != 4 or not record.sensitivity > 0] == []


def test_every_step_is_recorded_once_and_prompts_add_up(flux):
    first = host.calibrate(flux, steps=3)
    both = host.calibrate(flux, steps=3, cfg=2.0, positive=host.conditioning(guidance=1.0), calibration=first)
    samples = [c.layers["double_blocks.0.img_mlp.0"].inputs.samples for c in (first, both)]
    assert samples == [3 * 16, 3 * 16 + 3 * 2 * 16] and both.runs == 2


@pytest.mark.parametrize("share", [0.0, 0.5])
def test_a_partly_offloaded_model_with_a_lora_gives_the_same_statistics(share, folder):
    source = host.load_stock(families.write(families.flux(), folder / "diffusion_models" / "a.sft", torch.float32))
    model = loras.apply(source, loras.make(source, size=0.3))
    whole = host.calibrate(model)
    with host.resident(share):
        streamed = host.calibrate(model)
    for name, covariance in covariances(whole).items():
        assert error(covariances(streamed)[name], covariance) < 1e-4
        assert streamed.layers[name].sensitivity == pytest.approx(whole.layers[name].sensitivity, rel=1e-3)
    name = "single_blocks.0.linear2"
    assert error(covariances(host.calibrate(source))[name], covariances(whole)[name]) > 0.05


def test_an_int8_model_can_stand_in_for_the_float_one(flux):
    expected, calibration = host.sample(flux), host.calibrate(host.quantize(flux), latent=(4, 16, 16, 16))
    calibrated, plain = (host.quantize(flux, FOUR_BITS, calibration=c) for c in (calibration, None))
    assert not calibration.warnings and calibration.size == flux.model_size()
    assert error(host.sample(calibrated), expected) < 0.9 * error(host.sample(plain), expected)


def test_a_saved_calibration_gives_the_same_bytes_in_load_and_quantize(flux, folder):
    saved = host.run("SaveCalibration", calibration=host.calibrate(flux)).ui["files"][0]
    assert saved == {"filename": "calibration_00001_.safetensors", "subfolder": "calibrations", "type": "output"}
    loaded = host.run("LoadCalibration", calibration_name=saved["filename"])[0]
    inputs = {"model_name": "flux.safetensors", "method": {"method": FOUR_BITS}, "calibration": loaded}
    models = host.run("LoadAndQuantize", **inputs)[0], host.quantize(flux, FOUR_BITS, calibration=loaded)
    first, second = ((folder / "diffusion_models" / host.save(model)).read_bytes() for model in models)
    assert first == second
    with pytest.raises(QuantError, match="refresh"):
        host.run("LoadCalibration", calibration_name="absent.safetensors")


def test_the_disk_cache_tells_calibrations_apart(flux, folder):
    inputs = {"model_name": "flux.safetensors", "method": {"method": FOUR_BITS}, "target_modules": "linear1"}
    first, second = host.calibrate(flux), host.calibrate(flux, seed=1)
    reports = [
        host.run("LoadAndQuantize", **inputs, cache=host.run("DiskCache")[0], calibration=calibration)[1]
        for calibration in (None, first, second, host.calibrate(flux))
    ]
    assert ["loaded from" in report for report in reports] == [False, False, False, True]
    assert " 1 calibrated" in reports[-1]


def test_bad_input(flux, folder):
    for inputs, message in (
        ({"positive": []}, "no prompt"),
        ({"denoise": 0.0}, "never runs"),
        ({"statistics_gb": 0.0001}, "at least"),
        ({"positive": [[torch.full((1, 8, 256), torch.nan), host.conditioning()[0][1]]]}, "txt_in .*NaN"),
    ):
        with pytest.raises(QuantError, match=message):
            host.calibrate(flux, **inputs)
        assert is_untouched(flux)
    wider = host.load_stock(families.write(families.flux(384), folder / "diffusion_models" / "wider.safetensors"))
    with pytest.raises(QuantError, match="another model"):
        host.quantize(wider, calibration=host.calibrate(flux))


@pytest.mark.parametrize("calls", [1, 2, 3], ids=["in the probe", "in the backward pass", "in sampling"])
def test_cancel_leaves_the_model_as_it_was(flux, calls):
    expected, seen = host.sample(flux), []

    def press_cancel(*_):
        seen.append(1)
        host.management.interrupt_current_processing(len(seen) == calls)

    layer = flux.model.diffusion_model.double_blocks[0].img_attn.proj
    with layer.register_forward_hook(press_cancel), pytest.raises(host.management.InterruptProcessingException):
        host.calibrate(flux)
    assert is_untouched(flux) and torch.equal(host.sample(flux), expected)


@pytest.mark.ci
def test_the_trained_t5():
    with torch.inference_mode():
        path = hf_hub_download("google-t5/t5-base", "model.safetensors")
        clip = comfy.sd.load_clip([path], clip_type=comfy.sd.CLIPType.STABLE_AUDIO)

    def encode(encoder):
        with torch.inference_mode():
            return encoder.encode_from_tokens(clip.tokenize("A portrait of a young sailor in warm evening light"))

    def quantize(**inputs):
        method = {"method": FOUR_BITS, "scale_search": True}
        return host.run("QuantizeTextEncoder", clip=clip, method=method, target_modules="block.0", **inputs)[0]

    with pytest.raises(QuantError, match="no prompts"):
        host.run("CalibrateTextEncoder", clip=clip, prompts=" \n\n")
    prompts = host.pack_module("calibrate_text_encoder").EXAMPLES.replace("\n", ". ")
    expected, calibration = encode(clip), host.run("CalibrateTextEncoder", clip=clip, prompts=prompts)[0]
    assert is_untouched(clip.patcher) and sum(bool(r.inputs and r.probes) for r in calibration.layers.values()) == 72
    tokens = sum(token != 0 for token, _ in clip.tokenize(prompts)["t5base"][0])
    assert {record.inputs.samples for record in calibration.layers.values() if record.inputs} == {tokens}
    assert error(encode(quantize(calibration=calibration)), expected) < error(encode(quantize()), expected)


def test_without_measure_effect_the_model_runs_only_its_steps(flux):
    calls = []
    with flux.model.diffusion_model.img_in.register_forward_hook(lambda *_: calls.append(1)):
        calibration = host.calibrate(flux, steps=3, measure_effect=False)
    assert len(calls) == 3 and not any(record.probes for record in calibration.layers.values())
    with pytest.raises(QuantError, match="measure_effect"):
        host.run("FitToMemory", calibration=calibration, size_gb=0.005)


@pytest.mark.parametrize("name", ["flux", "wan", "ltx"])
def test_a_large_latent_is_probed_on_a_part_which_ranks_the_layers_alike(name, folder, monkeypatch):
    family = families.FAMILIES[name]
    model = host.load_stock(families.write(family, folder / "diffusion_models" / "model.safetensors"))
    latent = {"flux": (1, 16, 32, 32), "wan": (1, 16, 5, 16, 24), "ltx": (1, 128, 5, 8, 12)}[name]
    extra = {"flux": {"reference_latents": [torch.randn(1, 16, 24, 40)]}, "wan": {}}
    positive = host.conditioning(family.context, **extra.get(name, {"attention_mask": torch.ones(1, 8).long()}))
    whole = host.calibrate(model, latent=latent, positive=positive)
    probing, tokens = host.pack_module("host.jobs.probing"), []
    monkeypatch.setattr(probing, "PROBE_TOKENS", 100)
    layer = model.model.diffusion_model.get_submodule(max(whole.layers, key=lambda n: whole.layers[n].most_tokens))
    note = lambda _, args: tokens.append(args[0].shape[1]) if host.management.in_training else None  # noqa: E731
    with layer.register_forward_pre_hook(note):
        part = host.calibrate(model, latent=latent, positive=positive)
    assert not part.warnings and 40 < min(tokens) <= max(tokens) < 120
    logs = [torch.tensor([r.sensitivity for r in c.layers.values() if r.probes]).log() for c in (whole, part)]
    assert torch.stack(logs).corrcoef()[0, 1] > 0.9
    assert all(torch.equal(covariances(part)[key], value) for key, value in covariances(whole).items())
