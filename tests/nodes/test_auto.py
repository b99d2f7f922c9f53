"""Auto Quantize and Auto Quantize Text Encoder, in a real ComfyUI."""

import math
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import auto
import comfy.sd
import comfy.sd1_clip
import families
import gguf
import host
import loras
import pytest
import torch
from auto import GIB, distance, size_at
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from toy import error

from quant_core import QuantError

W4A8 = "comfy_kitchen_int4_w4a8"


@pytest.fixture
def flux(folder):
    return host.load_stock(families.write(auto.family(), folder / "diffusion_models" / "flux.safetensors"))


@pytest.fixture
def clip(folder):
    return auto.load_clip(auto.write_clip(folder))


@pytest.fixture
def stages(monkeypatch):
    said = []
    for module in ("flow", "stages", "measuring"):
        monkeypatch.setattr(
            host.pack_module(f"host.jobs.auto.{module}"), "announce", lambda text, **_: said.append(text)
        )
    return said


@pytest.fixture
def one_measured_step(monkeypatch):
    """For large latents, where the error's nine steps would take most of the test's time."""
    monkeypatch.setattr(host.pack_module("host.jobs.auto.baselines"), "STEPS_OF_EACH_PROMPT", ((0,),))


def test_a_model_that_fits_gets_int8(flux, clip):
    result = auto.run(flux)
    assert 8 < result.bits < 8.3 and result.spare > 0 and result.stock and not result.on_card
    assert result.error is None and "Connect clip" in result.text and "Connect clip" in result.calibration.message
    plain, wanted = loras.block_weights(host.quantize(flux)), loras.block_weights(result.model)
    assert all(
        torch.equal(plain[key].dequantize(), wanted[key].dequantize())
        == ("mod.lin" not in key and "modulation" not in key)
        for key in plain
    )
    assert distance(host.load_stock(host.save(result.model)), result.model, clip) < 0.02


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.quick("False")
def test_a_size_is_used_and_never_exceeded_and_the_floor_is_named(flux, clip, calibrated):
    inputs, floor, top = {"clip": clip} if calibrated else {}, size_at(flux, 3 if calibrated else 4), size_at(flux, 8)
    errors = []
    for size in (floor, (2 * floor + top) // 3, top - 1):
        result = auto.run(flux, size_gb=size / GIB, **inputs)
        model = result.model
        assert size - 0.08 * (top - floor) <= model.model_size() <= size
        assert result.bits >= (3.5 if calibrated else 4.5)
        errors.append(distance(model, flux, clip))
    assert errors == sorted(errors, reverse=True)
    with pytest.raises(QuantError, match="size_gb") as refusal:
        auto.run(flux, size_gb=0.98 * floor / GIB, **inputs)
    suggested = re.search(r"size_gb of (\d\.\d{1,3}) ", str(refusal.value))[1]
    assert auto.run(flux, size_gb=float(suggested), **inputs).model.model_size() > 0.98 * floor


@pytest.mark.parametrize("measured", [True, False])
def test_a_layer_without_statistics_gets_no_three_bits(flux, clip, measured):
    inputs = host.sampler_inputs((1, 16, 16, 16), positive=auto.encoded(clip))
    made = host.run("Calibrate", model=flux, measure_effect=measured, **inputs)[0]
    unseen = next(name for name in made.layers if name.endswith("txt_mlp.0"))
    blank = replace(made.layers[unseen], inputs=None, tokens=None, sensitivity=0.0)
    calibration, floor = replace(made, layers={**made.layers, unseen: blank}), size_at(flux, 3)
    with pytest.raises(QuantError, match="statistics"):
        auto.run(flux, size_gb=floor / GIB, calibration=calibration)
    one_more_bit = math.prod(blank.layer.shape) // 8
    methods = auto.run(flux, size_gb=(floor + one_more_bit + 100) / GIB, calibration=calibration).methods
    assert [name.endswith("txt_mlp.0") for name, method in methods.items() if method == W4A8] == [True]


def test_with_too_little_memory_it_stops_at_the_floor(flux, clip, monkeypatch):
    floors = {4.5: (size_at(flux, 4), {}), 3.5: (size_at(flux, 3), {"clip": clip})}
    monkeypatch.setattr(host.management, "get_total_memory", lambda *_, **__: 4 << 20)
    for bits, (size, inputs) in floors.items():
        result = auto.run(flux, **inputs)
        model = result.model
        assert model.model_size() == size and bits <= result.bits < bits + 0.2
        assert result.spare < 0 and result.default["limit"] == "RAM"


def test_calibrating_helps_and_the_stated_error_is_true_of_another_prompt(flux, clip):
    size, expected = size_at(flux, 4) / GIB, host.sample(flux, positive=auto.encoded(clip))
    result = auto.run(flux, size_gb=size, clip=clip, effort="normal")
    model = result.model
    assert "model-written" in result.calibrated_on
    assert distance(model, flux, clip) < 0.8 * distance(auto.run(flux, size_gb=size).model, flux, clip)
    inputs = host.sampler_inputs((1, 16, 16, 16), positive=auto.encoded(clip), seed=9)
    compared = host.run("CompareModels", reference=flux, model=model, **inputs)[0]
    steps = [float(share) / 100 for share in re.findall(r"sigma .* ([\d.]+)%", compared)]
    assert result.error == pytest.approx(sum(steps) / len(steps), rel=0.3)
    assert torch.equal(host.sample(flux, positive=auto.encoded(clip)), expected)


def test_the_error_has_a_scale_and_another_model_is_measured_on_the_same_prompts(flux, clip, folder):
    nvfp4, inputs = host.quantize(flux, "comfy_kitchen_nvfp4"), {"clip": clip, "size_gb": size_at(flux, 4) / GIB}
    first = auto.run(flux, **inputs, compare_with=nvfp4)
    own, other = first.comparison
    assert own["error"] == first.error == first.scale["own"] and other["size"] == nvfp4.model_size()
    assert first.error < other["error"] == pytest.approx(first.scale["stock"]) and other["seconds_a_step"] > 0
    assert first.scale["another_seed"] > 5 * other["error"] and "closer" in first.text
    again = auto.run(flux, **inputs, compare_with=host.load_prequantized(write_q8(folder)))
    assert again.is_hit and again.scale == first.scale and again.comparison[1]["error"] < 0.3 * first.error
    assert "is further" in again.text and not host.management.loaded_models()[1:]
    wan = host.load_stock(families.write(families.FAMILIES["wan"], folder / "diffusion_models" / "wan.safetensors"))
    with pytest.raises(QuantError, match="another kind"):
        auto.run(flux, clip=clip, compare_with=wan)


def test_it_shows_the_plan_first_then_previews_and_the_time_left_and_a_hit_quantizes_nothing(
    flux, clip, stages, monkeypatch
):
    shown = []
    monkeypatch.setattr("comfy.utils.PROGRESS_BAR_HOOK", lambda done, total, preview, **_: shown.append(preview))
    auto.run(flux, clip=clip)
    assert re.match(r"Plan: .* 8\.\d bits.*minute", stages[1]) and any(shown)
    assert sum("Calibrating" in text and "Time left" in text for text in stages) >= 6
    stages.clear()
    auto.run(flux, clip=clip)
    assert [stage.split()[0] for stage in stages] == ["Reading", "Loading", "Done"]


def test_the_time_left_follows_the_measured_steps(stages, monkeypatch):
    module, clock = host.pack_module("host.jobs.auto.stages"), iter([0, 500, 560])
    monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    show = module.countdown("Calibrating", "", 120, 60)
    for share in (0, 0.1, 0.1, 0.2):
        show("", share)
    assert [re.search(r"(\d+) minutes", text)[1] for text in stages] == ["3", "3", "9"]


def test_the_held_out_prompts_are_not_calibrated_on():
    shipped = host.pack_module("host.jobs.auto.runners").shipped
    assert len(set(shipped("calibration"))) > 200 and not set(shipped("held_out")) & set(shipped("calibration"))


@pytest.mark.parametrize("stage", ["Calibrating", "Choosing", "Quantizing", "Measuring"])
@pytest.mark.quick("Choosing|Measuring")
def test_cancel_keeps_the_finished_stages(flux, clip, stage, kept, monkeypatch):
    inputs = {"size_gb": size_at(flux, 5) / GIB, "clip": clip}
    with monkeypatch.context() as patch, pytest.raises(host.management.InterruptProcessingException):
        for module in ("flow", "stages", "measuring"):
            patch.setattr(
                host.pack_module(f"host.jobs.auto.{module}"),
                "announce",
                lambda text, **_: host.management.interrupt_current_processing(text.startswith(stage)),
            )
        auto.run(flux, **inputs)
    assert not list(kept.glob(".*.part")) and not any(m._forward_pre_hooks for m in flux.model.modules())
    result = auto.run(flux, **inputs)
    assert (result.calibrated_now, result.is_hit) == (stage == "Calibrating", stage == "Measuring") and result.error


def write_q8(folder):
    writer = gguf.GGUFWriter(folder / "diffusion_models" / "q8.gguf", "flux")
    for key, value in load_file(folder / "diffusion_models" / "flux.safetensors").items():
        kind = gguf.GGMLQuantizationType.Q8_0 if value.ndim == 2 and "blocks" in key else gguf.GGMLQuantizationType.F32
        writer.add_tensor(key, gguf.quantize(value.float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return "q8.gguf"


SOURCES = {
    "fp8": lambda flux, folder: host.load_stock("flux.safetensors", "fp8_e4m3fn"),
    "scaled fp8": lambda flux, folder: host.load_stock(host.save(host.quantize(flux, "comfy_kitchen_fp8_w8a8"))),
    "int8": lambda flux, folder: host.load_stock(host.save(host.quantize(flux))),
    "Q8_0": lambda flux, folder: host.load_prequantized(write_q8(folder)),
    "mapped": lambda flux, folder: host.load_prequantized("flux.safetensors"),
}


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.quick("scaled|Q8_0")
@pytest.mark.ci
def test_each_kind_of_source(kind, flux, clip, folder):
    source = SOURCES[kind](flux, folder)
    result = auto.run(source)
    whole, report = result.model, result.text
    assert ("Nothing" in report.splitlines()[0]) == (kind == "int8")
    assert "Layers: 13 " in report and result.bits < 8.3 and distance(whole, source, clip) < 0.02
    size = whole.model_size() - (size_at(flux, 8) - size_at(flux, 4))
    for each in (source, loras.apply(source, loras.make(flux, size=0.3))):
        size += (each is not source) * 4 * 600_000 * (kind == "fp8")  # Merging widens the float layers.
        result = auto.run(each, size_gb=size / GIB, clip=clip)
        model, report = result.model, result.text
        assert model.model_size() <= size and "13 calibrated" in report.replace("12 cal", "13 cal")
        assert distance(model, each, clip) < 0.08


def test_a_source_of_4_bits_is_not_rounded_again(flux, clip):
    source = host.quantize(flux, W4A8)
    result = auto.run(source, clip=clip)
    model, report = result.model, result.text
    assert "Nothing" in report.splitlines()[0] and distance(model, source, clip) == 0
    with pytest.raises(QuantError, match="fewer than 8 bits"):
        auto.run(source, clip=clip, size_gb=0.99 * source.model_size() / GIB)


@pytest.mark.ci
def test_a_model_larger_than_ram_is_calibrated_on_a_copy_which_is_dropped(clip, folder, monkeypatch):
    source = host.load_prequantized(families.write(auto.family(depth=6), folder / "diffusion_models" / "a.safetensors"))
    size = size_at(source, 4) / GIB
    shutil.rmtree(host.folder_paths.get_temp_directory())
    auto.with_free_ram(monkeypatch, 30 << 20)
    result = auto.run(source, clip=clip, size_gb=size)
    assert result.scope["copy_bits"] >= 4.5 and result.scope["memory"] < result.scope["wanted_memory"]
    assert not list(folder.parent.glob(f"{folder.name} temp/**/*.safetensors"))
    assert distance(result.model, source, clip) < 0.9 * distance(auto.run(source, size_gb=size).model, source, clip)


def test_what_cannot_fit_is_refused_before_any_work(flux, clip, stages, monkeypatch):
    huge = {"samples": torch.zeros(1, 16, 1, 1).expand(1, 16, 40000, 40000)}
    with pytest.raises(QuantError, match="latent_image"):
        auto.run(flux, clip=clip, latent_image=huge)
    auto.with_free_ram(monkeypatch, 1 << 20)
    with pytest.raises(QuantError, match=r"at least .*RAM"):
        auto.run(flux, clip=clip)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(QuantError, match="disk space"):
        auto.run(flux)
    assert {stage.split()[0] for stage in stages} == {"Reading"}


def test_a_video_model_with_its_own_prompt_and_part_of_a_schedule(folder, one_measured_step):
    wan = host.load_stock(families.write(families.FAMILIES["wan"], folder / "diffusion_models" / "wan.safetensors"))
    size, seen, sigmas = size_at(wan, 5) / GIB, set(), torch.tensor([0.875, 0.6, 0.3, 0.0])
    wan.model.diffusion_model.register_forward_pre_hook(
        lambda _, args: seen.add((args[0].shape[2:], args[1][0].item()))
    )
    inputs = {"positive": host.conditioning(4096), "sigmas": sigmas, "latent_image": None, "cfg": 1.0}
    report = auto.run(wan, size_gb=size, **inputs).text
    assert {shape for shape, _ in seen} == {(5, 48, 80)} and sorted(round(t) for _, t in seen) == [300, 600, 875]
    assert "seeds" in report and "Warning" not in report


def test_rules_a_calibration_and_stock_formats_only(flux, clip):
    size, rules = size_at(flux, 6) / GIB, host.rules(("img_attn.proj", "keep"), ("linear2", W4A8))
    calibration = host.calibrate(flux, positive=auto.encoded(clip), measure_effect=False)
    result = auto.run(flux, size_gb=size, rules=rules, calibration=calibration)
    model, report = result.model, result.text
    assert re.search(r"img_attn.proj +float", report) and re.search(rf"linear2 +{W4A8}", report)
    assert model.model_size() <= size * GIB and "alike" in report and "not measured" in report
    result = auto.run(flux, size_gb=size, clip=clip, stock_formats_only=True)
    model, report = result.model, result.text
    assert result.stock and distance(host.load_stock(host.save(model)), model, clip) < 0.02


def test_bad_input(flux, clip, folder):
    wan = host.load_stock(families.write(families.FAMILIES["wan"], folder / "diffusion_models" / "wan.safetensors"))
    for model, inputs, message in (
        (flux, {"size_gb": -1.0}, "0 or more"),
        (flux, {"size_gb": 1e-12}, "not fit"),
        (flux, {"effort": "most"}, "Unknown effort"),
        (flux, {"positive": []}, "no prompt"),
        (flux, {"clip": clip, "sigmas": torch.ones(1)}, "never runs"),
        (wan, {"clip": clip}, "text encoder"),
        (wan, {"calibration": host.calibrate(flux, positive=auto.encoded(clip))}, "another model"),
    ):
        with pytest.raises(QuantError, match=message):
            auto.run(model, **inputs)
    assert any("sigmas" in warning for warning in auto.run(flux, sigmas=torch.tensor([1.0, 0.0])).warnings)


def test_a_text_encoder_gets_a_narrow_table_and_is_saved_as_it_is(clip):
    nvfp4 = host.run("QuantizeTextEncoder", clip=clip, method={"method": "comfy_kitchen_nvfp4"})[0]
    inputs = {"clip": clip, "size_gb": nvfp4.patcher.model_size() / GIB}
    result = auto.Result(host.run("AutoQuantizeTextEncoder", **inputs))
    report = result.text
    expected = auto.encoded(clip)[0][0]
    got, plain = (error(auto.encoded(each)[0][0], expected) for each in (result.model, nvfp4))
    assert result.size <= nvfp4.patcher.model_size() and got < 0.5 * plain
    assert result.error == pytest.approx(got, rel=0.5) and "model-written" in report
    assert re.search(r"token_embedding +comfy_kitchen_int[56]", report) and not result.stock
    assert auto.Result(host.run("AutoQuantizeTextEncoder", **inputs)).is_hit
    assert "2 of your" in host.run("AutoQuantizeTextEncoder", clip=clip, prompts="a cat\r\n\r\na dog\n")[1]


@pytest.mark.slow
def test_t5_base_gains_6_db_over_nvfp4_at_its_size():
    with torch.inference_mode():
        path = hf_hub_download("google-t5/t5-base", "model.safetensors")
        t5 = comfy.sd.load_clip([path], clip_type=comfy.sd.CLIPType.STABLE_AUDIO)
    nvfp4 = host.run("QuantizeTextEncoder", clip=t5, method={"method": "comfy_kitchen_nvfp4"})[0]
    result, report = host.run("AutoQuantizeTextEncoder", clip=t5, size_gb=nvfp4.patcher.model_size() / GIB).result[:2]
    texts = (host.ROOT / "benchmarks" / "quality_prompts.txt").read_text("utf-8").splitlines()
    wanted, plain, got = (torch.cat([auto.encoded(c, text)[0][0] for text in texts]) for c in (t5, nvfp4, result))
    print(report[:1500], error(got, wanted), error(plain, wanted))
    assert result.patcher.model_size() <= nvfp4.patcher.model_size()
    assert error(got, wanted) < 0.5 * error(plain, wanted)
    names = [file["filename"] for file in host.run("SaveQuantizedTextEncoder", clip=result).ui["files"]]
    again = host.run("LoadPrequantizedTextEncoder", clip_name=names[0], type="stable_audio")[0]
    assert torch.equal(auto.encoded(again)[0][0], auto.encoded(result)[0][0])


@pytest.mark.parametrize("own_latent", [True, False])
def test_minimax_h3_which_has_no_gradient_and_a_latent_of_two_parts(own_latent, folder, monkeypatch, one_measured_step):
    family = families.FAMILIES["minimax_h3"]
    h3 = host.load_stock(families.write(family, folder / "diffusion_models" / "h3.safetensors"))
    shapes = host.pack_module("host.jobs.auto.latents")
    monkeypatch.setattr(host.pack_module("host.jobs.probing"), "PROBE_TOKENS", 600)
    latent = {"samples": shapes.empty_latent(h3, shapes.Resolution(64, 64, 5))} if own_latent else None
    inputs = {"positive": host.conditioning(family.context), "latent_image": latent, "steps": 1}
    result = auto.run(h3, size_gb=size_at(h3, 5) / GIB, **inputs)
    model, report = result.model, result.text
    assert "noise" in report and "alike" not in report and "no input" not in report
    assert error(families.sample(model, family), families.sample(h3, family)) < 0.1 > result.error


def test_loras_that_stay_beside_a_kept_layer_count_in_the_size(flux):
    source = loras.apply(host.quantize(flux), loras.make(flux, size=0.3))
    rules = host.rules(("double_blocks", "keep"))
    size = auto.run(source, rules=rules).model.model_size() - 100_000
    model = auto.run(source, rules=rules, size_gb=size / GIB).model
    assert model.patches and size - 100_000 < model.model_size() <= size


def test_blocks_of_an_encoder_past_the_one_that_is_used_get_the_fewest_bits(clip):
    clip.cond_stage_model.clip_l.options_default = ("hidden", -2, True)  # As in SDXL.
    rules = host.rules(("token_embedding", "keep"))
    size = host.run("QuantizeTextEncoder", clip=clip, method={"method": W4A8}, rules=rules)[0].patcher.model_size()
    runner = host.pack_module("host.jobs.auto.runners")
    encode = comfy.sd1_clip.SDClipModel.forward
    with pytest.MonkeyPatch.context() as patch:  # Without the pooled output, which the last block does make.
        patch.setattr(comfy.sd1_clip.SDClipModel, "forward", lambda *args: (encode(*args)[0], None))
        inputs = {"prompts": "\n".join(runner.shipped("calibration")[:4]), "rules": rules, "size_gb": size / GIB}
        report = host.run("AutoQuantizeTextEncoder", clip=clip, **inputs)[1]
    assert set(re.findall(r"layers\.1\.\S+ +comfy_kitchen_int(\d)", report)) == {"3"}
