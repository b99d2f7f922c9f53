"""Auto Quantize does its work once, and does it again only where the model would be worse otherwise."""

import gc
import json
import os
import shutil
from pathlib import Path

import auto
import families
import host
import loras
import pytest
import torch
from auto import GIB, size_at
from comfy_extras import nodes_model_advanced, nodes_model_merging
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from quant_core.pipeline.run_details import RecalibrationReason
from quant_core.planning.speed import AvailableMemory
from quant_core.store import digests


@pytest.fixture
def flux(folder):
    return host.load_stock(families.write(auto.family(), folder / "diffusion_models" / "flux.safetensors"))


@pytest.fixture
def clip(folder):
    return auto.load_clip(auto.write_clip(folder))


@pytest.fixture
def run(flux, clip):
    """Auto Quantize on two layers, at a size that needs a plan."""
    rules = host.rules(("txt_attn, *_mlp, *_mod, single_blocks", "keep"))
    size = host.quantize(flux, rules=rules).model_size() - 50_000
    return lambda model=flux, **inputs: auto.run(
        model, **{"clip": clip, "rules": rules, "size_gb": size / GIB} | inputs
    )


def restart():
    shutil.rmtree(host.folder_paths.get_temp_directory(), ignore_errors=True)
    digests._digest_of_version.cache_clear()


def with_post_cfg(model, factor):
    patched = model.clone()
    patched.set_model_sampler_post_cfg_function(lambda args: args["denoised"] * factor)
    return patched


def test_small_changes_neither_calibrate_nor_round_again_and_each_gets_its_own_error(flux, clip, run, monkeypatch):
    def shifted(shift):
        return nodes_model_advanced.ModelSamplingFlux().patch(flux, shift, shift, 1024, 1024)[0]

    skipping = clip.clone()
    skipping.clip_layer(-2)
    first = run()
    monkeypatch.setattr("comfyui_version.__version__", "0.99.0")
    changes = [
        {"model": shifted(0.5)},
        {"model": shifted(2.0)},
        {"steps": 3},
        {"sigmas": torch.tensor([1.0, 0.7, 0.0])},
        {"latent_image": {"samples": torch.zeros(1, 16, 20, 12)}},
        {"latent_image": {"samples": torch.zeros(1, 16, 12, 20)}},
        {"clip": skipping},
        {"model": with_post_cfg(flux, 1.02)},
        {"model": with_post_cfg(flux, 1.05)},
    ]
    results = [run(**change) for change in changes]
    assert first.calibrated_now and [result.is_hit for result in results] == [True] * len(changes)
    # Shifts and patches make another model. The other inputs only say what to calibrate on.
    assert [result.error == first.error for result in results] == ["model" not in change for change in changes]
    assert len({result.error for result in results}) == 5


def test_a_patch_on_a_part_of_the_schedule_gets_no_other_models_error(flux, run):
    patched = flux.clone()
    patched.set_model_sampler_post_cfg_function(lambda a: a["denoised"] * (1.3 if 0.72 < a["sigma"][0] < 0.89 else 1))
    plain, result = run(), run(patched)
    assert result.is_hit and result.error != plain.error


def test_an_edit_model_with_a_patch_is_found_again_for_another_picture(flux, clip, run):
    def edit(*sides):
        positive = [
            [text, {**own, "reference_latents": [torch.randn(1, 16, *sides)]}] for text, own in auto.encoded(clip)
        ]
        return run(with_post_cfg(flux, 1.25), positive=positive, latent_image={"samples": torch.zeros(1, 16, *sides)})

    assert edit(8, 12).calibrated_now and edit(12, 8).is_hit


def test_a_size_that_allows_int8_does_not_get_a_slightly_smaller_default(flux, monkeypatch):
    room = int(0.93 * size_at(flux, 8))
    monkeypatch.setattr(
        host.pack_module("host.jobs.auto.job"), "room_for", lambda *_: AvailableMemory(False, GIB, room)
    )
    assert auto.run(flux).bits < 8 < auto.run(flux, size_gb=100.0).bits


def test_another_kind_of_prediction_or_a_finished_latent_is_noticed(flux, clip):
    module, runners = (host.pack_module(f"host.jobs.auto.{name}") for name in ("signature", "runners"))

    def signature(model=flux, **inputs):
        return runners.DiffusionRunner(model, clip, **inputs).signature()

    eps, v = (
        nodes_model_advanced.ModelSamplingDiscrete().patch(flux, kind, False)[0] for kind in ("eps", "v_prediction")
    )
    assert module.difference(signature(eps), signature(v)) is RecalibrationReason.PATCHES
    late = {"sigmas": torch.tensor([0.3, 0.0])}
    finished = signature(**late, latent_image={"samples": torch.randn(1, 16, 8, 8)})
    assert module.difference(signature(**late), finished) is RecalibrationReason.LATENT


def test_the_workflows_nodes_are_known_again_after_a_tweak(monkeypatch):
    def others(shift, file):
        prompt = {
            "1": {"class_type": "UNETLoader", "inputs": {"unet_name": file}},
            "2": {"class_type": "ModelSamplingSD3", "inputs": {"model": ["1", 0], "shift": shift}},
            "3": {"class_type": "QuantCoreAutoQuantize", "inputs": {"model": ["2", 0], "size_gb": 0}},
        }
        monkeypatch.setattr(workflow, "running_prompt", lambda: prompt)
        return workflow.running_nodes()[1]

    workflow = host.pack_module("host.workflow")
    assert others(5, "a") == others(8, "a") != others(5, "b")


def test_a_second_start_runs_no_model_and_needs_no_free_ram(clip, run, monkeypatch):
    first = run()
    restart()
    auto.with_free_ram(monkeypatch, 1)
    source, calls = host.load_stock("flux.safetensors"), []
    source.model.diffusion_model.register_forward_pre_hook(lambda *_: calls.append(1))
    again = run(source)
    assert again.is_hit and not calls and again.error == first.error
    assert auto.distance(again.model, first.model, clip) == 0
    assert again.calibration.digest() == first.calibration.digest()


def test_another_size_keeps_the_calibration_which_other_nodes_take(flux, clip):
    first, second = (auto.run(flux, clip=clip, size_gb=size_at(flux, bits) / GIB) for bits in (8, 4))
    assert first.calibrated_now and not second.calibrated_now and not second.is_hit
    rules = host.run("FitToMemory", calibration=first.calibration, size_gb=size_at(flux, 6) / GIB)[0]
    assert host.quantize(flux, rules=rules, calibration=first.calibration).model_size() <= size_at(flux, 6)


def test_a_lora_stays_unrounded_at_any_strength_and_is_saved_whole(flux, clip, folder):
    lora, size = loras.make(flux, size=0.04), (size_at(flux, 3) + 600_000) / GIB
    weak, strong = (auto.run(loras.apply(flux, lora, s), clip=clip, size_gb=size) for s in (0.8, 0.9))
    assert strong.is_hit and strong.adapters == 13 and strong.error != weak.error
    assert strong.model.model_size() <= size * GIB and strong.bits < 4.5
    bare = strong.model.clone()
    bare.patches = {}
    assert auto.distance(loras.apply(bare, lora, 0.9), strong.model, clip) < 1e-5

    source = host.load_stock("flux.safetensors")
    result = auto.run(loras.apply(source, lora, 0.9), clip=clip, size_gb=size).model
    del source  # It has to be loaded again for saving.
    host.management.unload_all_models(), gc.collect()
    name = host.save(result)
    saved, plain = loras.block_weights(host.load_prequantized(name)), loras.block_weights(flux)
    wanted = loras.block_weights(
        host.quantize(
            loras.apply(flux, lora, 0.9), rules=host.rules(("*_blocks", "keep"), ("img_in", "comfy_kitchen_int8_w8a8"))
        )
    )
    changes = {key: (wanted[key] - plain[key], saved[key].dequantize() - plain[key]) for key in plain}
    kept = sum((a * b).sum() for a, b in changes.values()) / sum(a.square().sum() for a, _ in changes.values())
    assert kept == pytest.approx(1, abs=0.05) and header(folder, name)["calibrated"]

    result = auto.run(loras.apply(host.load_stock("flux.safetensors"), lora, 0.9), clip=clip, size_gb=size).model
    host.management.unload_all_models(), gc.collect()
    (folder / "diffusion_models" / "flux.safetensors").unlink()
    assert auto.distance(host.load_prequantized(host.save(result)), result, clip) < 1e-5


def test_a_patch_that_cannot_run_beside_the_product_is_rounded_in_without_calibrating(flux, clip, run):
    run()
    patched = loras.apply(flux, loras.make(flux, "loha", size=0.2))
    result = run(patched)
    assert not result.model.patches and not result.calibrated_now and not result.is_hit
    assert auto.distance(result.model, patched, clip) < 0.2 * auto.distance(flux, patched, clip)


def test_a_merge_is_found_again_and_another_ratio_is_not(flux, folder, run):
    other = {key: value * 1.1 for key, value in load_file(folder / "diffusion_models" / "flux.safetensors").items()}
    save_file(other, folder / "diffusion_models" / "other.safetensors")

    def merged(ratio):
        with torch.inference_mode():
            return nodes_model_merging.ModelMergeSimple().merge(flux, host.load_stock("other.safetensors"), ratio)[0]

    results = [run(merged(ratio)) for ratio in (0.5, 0.5, 0.2)]
    assert [result.is_hit for result in results] == [False, True, False] and results[2].calibrated_now


def test_what_would_make_the_model_worse_calibrates_again_and_says_why(flux, folder, run):
    tensors = load_file(auto.write_clip(folder))
    save_file(
        {key: value.flip(0).contiguous() for key, value in tensors.items()}, folder / "clip" / "wrong.safetensors"
    )
    good = run()
    for cause, change in (
        (RecalibrationReason.ENCODER, {"clip": auto.load_clip(folder / "clip" / "wrong.safetensors")}),
        (RecalibrationReason.SIGMAS, {"sigmas": torch.tensor([1.0, 0.95, 0.875])}),
        (RecalibrationReason.PATCHES, {"model": with_post_cfg(flux, 3.0)}),
        (RecalibrationReason.LORAS, {"model": loras.apply(flux, loras.make(flux, size=0.2), 5.0), "size_gb": 0.0}),
    ):
        changed, back = run(**change), run()
        assert changed.calibrated_now and changed.redone == cause and cause in changed.text
        assert back.is_hit and back.error == good.error


def test_the_experts_of_one_schedule_differ_and_a_shift_does_not(flux):
    signature = host.pack_module("host.jobs.auto.signature")

    def experts(shift, steps):
        times = torch.linspace(1, 0, steps + 1)
        sigmas = shift * times / (1 + (shift - 1) * times)
        parts = sigmas[: steps // 2 + 1], sigmas[steps // 2 :]
        return [{RecalibrationReason.SIGMAS.name: signature.of_sigmas(flux, part)} for part in parts]

    for shift, steps in ((8, 20), (5, 21), (5, 4), (3, 5), (1, 20)):
        (high, low), (other_high, other_low) = experts(5, 20), experts(shift, steps)
        assert signature.difference(high, other_high) is signature.difference(low, other_low) is None
        assert (
            signature.difference(high, other_low) is signature.difference(low, other_high) is RecalibrationReason.SIGMAS
        )


@pytest.mark.parametrize("loader", [host.load_stock, host.load_prequantized])
def test_a_source_replaced_by_one_of_the_same_size_and_date_is_noticed(flux, folder, loader):
    path = folder / "diffusion_models" / "flux.safetensors"
    assert [auto.run(loader(path.name)).is_hit for _ in range(2)] == [False, True]
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2 + 20_000)
        file.write(bytes(4))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not auto.run(loader(path.name)).is_hit


def test_a_narrowed_calibration_is_redone_when_there_is_clearly_more_ram(run, kept, monkeypatch):
    with monkeypatch.context() as patch:
        auto.with_free_ram(patch, 12 << 20)
        narrow = run()
        auto.with_free_ram(patch, 12_700_000)
        assert run().is_hit and "redone" in narrow.text
    names = narrow.storage["name"], narrow.scope["memory"]
    del narrow
    host.management.unload_all_models()
    full = run()
    assert (
        full.redone == RecalibrationReason.RAM and full.scope["memory"] > 1.25 * names[1] and "redone" not in full.text
    )
    assert names[0] in dict(full.storage["evicted"]) and len(list(kept.glob("*.safetensors"))) == 2


def test_a_calibration_that_was_cut_short_is_redone_and_so_is_one_that_is_asked_for(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(host.pack_module("host.jobs.auto.job"), "measured_speeds", lambda *_: (1.0, 0.0, 0.0))
        assert run().scope["runs"] == 1 and run().is_hit
    assert run().redone == RecalibrationReason.TIME and run().is_hit
    assert run(recalibrate=True).redone == RecalibrationReason.ASKED and run().is_hit
    with monkeypatch.context() as patch, pytest.raises(NameError):
        patch.delattr(host.pack_module("host.jobs.auto.flow"), "pack")
        run(recalibrate=True)
    assert run().is_hit  # The old result stays until its replacement exists.
    assert run(effort="normal", steps=1).redone == RecalibrationReason.EFFORT and run().is_hit


def test_deleted_files_leave_no_figure_behind_and_a_result_outlasts_its_calibration(run, kept, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(host.pack_module("host.jobs.auto.job"), "measured_speeds", lambda *_: (1.0, 0.0, 0.0))
        short = run().error
    for path in kept.glob("*.safetensors"):
        path.unlink()
    full = run()
    assert full.scope["runs"] == 3 and full.error != short
    next(kept.glob("*calibration*.safetensors")).unlink()
    again = run()
    assert again.is_hit and again.error == full.error and "recalibrate" in again.calibration.message


def test_a_failed_measurement_does_not_fail_the_model(clip, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(host.pack_module("host.jobs.auto.baselines"), "Trace")
        first = run()
    again = run()
    assert first.error is None and "Trace" in first.error_failure and again.is_hit and again.error > 0
    assert auto.distance(first.model, again.model, clip) == 0


def test_results_that_pass_the_limit_together_keep_the_first_and_say_so(flux, clip, kept, folder):
    size = (kept / f"{auto.run(flux).storage['name']}.safetensors").stat().st_size
    host.run("DiskCache", size_gb=1.2 * size / GIB)
    for _ in range(2):
        restart()
        host.run("DiskCache")  # One that is left at its default changes nothing.
        model, other = auto.run(flux), auto.run(flux, size_gb=size_at(flux, 5) / GIB)
        assert model.is_hit and not other.storage["evicted"] and other.storage["refusals"]
        assert str(folder.parent) not in model.text + other.text


def test_the_cache_node_lists_and_removes_entries(flux, kept):
    name = auto.run(flux).storage["name"]
    [line] = [line for line in host.run("DiskCache").ui["text"][0].splitlines() if line.startswith(name)]
    assert name.startswith("flux_8.") and "MiB" in line and "last used" in line
    assert host.run("DiskCache", remove="flux").ui["text"][0].startswith("Nothing")
    assert host.run("DiskCache", remove=f" {line}\n").ui["text"][0].startswith(f"Removed {name}")
    assert not list(kept.glob("*.safetensors"))


def test_an_encoder_is_found_again_with_clip_skip(clip):
    inputs = {"prompts": "a boat\na fox", "size_gb": 0.0}
    skipping = clip.clone()
    skipping.clip_layer(-2)
    first, second = (auto.Result(host.run("AutoQuantizeTextEncoder", clip=c, **inputs)) for c in (clip, skipping))
    assert second.is_hit and second.calibration.digest() == first.calibration.digest() and second.model.layer_idx == -2


def header(folder, name):
    with safe_open(Path(folder, "diffusion_models", name), "pt") as file:
        return json.loads(file.metadata()["quant_core"])


def test_the_header_says_calibrated_exactly_when_a_calibration_chose_codes(flux, folder):
    calibration = host.calibrate(flux, measure_effect=False)
    partly = host.quantize(flux, target_modules="linear1", calibration=calibration)
    name = host.save(partly)
    for model, expected in (
        (partly, True),
        (host.quantize(partly, "comfy_kitchen_int4_w4a8"), True),
        (host.load_prequantized(name), True),
        (host.quantize(host.load_stock(name)), True),
        (host.quantize(host.dequantize(partly)), False),
        (host.quantize(flux, "comfy_kitchen_fp8_w8a8", calibration=calibration), False),
        (host.quantize(flux), False),
    ):
        assert header(folder, host.save(model))["calibrated"] is expected
