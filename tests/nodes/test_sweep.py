"""The sweep of the modulation layers, held against the inputs that ComfyUI's own models give them."""

import auto
import families
import host
import loras
import pytest
import torch
from auto import GIB
from comfy_extras import nodes_flux
from modulation import (
    H3,
    QWEN,
    QWEN_MODULATION,
    QWEN_TIME,
    embedder_lora,
    inputs_seen,
    layer_error,
    sample_qwen,
    smooth_qwen,
)
from toy import error

from quant_core.calibration.sweep import POINTS

W3A8 = "comfy_kitchen_int3_w3a8"
OTHER_LAYERS = ("attn, img_mlp, txt_mlp", "keep")


def embedder_of(model):
    return host.pack_module("host.runtime.timesteps").embedder_of(model, model.patches)


def distance_from_the_curve(model, inputs):
    curve = embedder_of(model).inputs(torch.linspace(0, 1, 1001).repeat_interleave(2))
    return (torch.cdist(inputs.double(), curve.double()).amin(1) / inputs.norm(dim=1)).max()


@pytest.mark.parametrize("layered", [False, True])
def test_qwen_images_inputs_lie_on_the_swept_curve_also_with_a_lora(layered):
    plain = families.narrow_qwen_image(use_additional_t_cond=layered)
    patched = loras.apply(plain, embedder_lora(QWEN_TIME, 0.3))
    for model, other in ((plain, patched), (patched, plain)):
        seen = inputs_seen(model, lambda model: sample_qwen(model, torch.tensor([1, 0.617, 0.002, 0])))
        assert sorted(seen) == sorted([*QWEN_MODULATION, "norm_out.linear"])
        inputs = torch.cat(list(seen.values()))
        assert distance_from_the_curve(model, inputs) < 1e-3 and distance_from_the_curve(other, inputs) > 0.1


def test_minimax_h3s_inputs_lie_on_the_swept_curve(folder):
    h3 = host.load_stock(families.write(H3, folder / "diffusion_models" / "h3.safetensors"))
    seen = inputs_seen(h3, lambda model: families.sample(model, H3))
    assert len(seen) == 2 and distance_from_the_curve(h3, torch.cat(list(seen.values()))) < 1e-3


def test_a_model_that_is_only_derived_from_the_family_is_not_swept():
    model = families.narrow_qwen_image()
    network = model.model.diffusion_model
    network.__class__ = type("Derived", (type(network),), {})
    assert embedder_of(model) is None and auto.run(model, **QWEN).swept == 0


def test_without_clip_the_modulation_gets_3_bits_with_less_error_than_4_bits_had(monkeypatch):
    monkeypatch.setattr("quant_core.planning.formats.RANKS", ())
    model, rules = smooth_qwen(), host.rules(("txt_mlp, attn", "keep"))
    plain = host.quantize(model, "comfy_kitchen_int4_w4a8", rules=rules)
    result = auto.run(model, size_gb=plain.model_size() / GIB, rules=rules, **QWEN)
    assert result.swept == 2 and result.size <= plain.model_size() and "no input" not in result.text
    assert result.methods["transformer_blocks.0.img_mlp.net.2"] not in (W3A8, "comfy_kitchen_int4_w4a8")
    assert {result.methods[name] for name in QWEN_MODULATION} == {W3A8}
    assert layer_error(result.model, model) < 0.6 * layer_error(plain, model)
    assert auto.run(model, size_gb=plain.model_size() / GIB, rules=rules, **QWEN).is_hit


def test_a_lora_on_the_embedder_is_swept_with_it_and_one_that_comes_later_keeps_its_effect():
    model, lora = families.narrow_qwen_image(), embedder_lora(QWEN_TIME, 0.3)
    inputs = {"rules": host.rules(OTHER_LAYERS, ("img_mod, txt_mod", W3A8)), **QWEN}
    patched = loras.apply(model, lora)
    without, before = auto.run(model, **inputs), auto.run(patched, **inputs)
    after = loras.apply(without.model, lora)
    assert not before.is_hit and layer_error(before.model, patched) < 0.7 * layer_error(after, patched)
    assert layer_error(after, patched) < layer_error(host.quantize(patched, W3A8), patched)


def test_calibrate_sweeps_too_so_that_two_steps_serve_every_schedule():
    model = families.narrow_qwen_image()
    calibration = host.calibrate(model, latent=(1, 16, 1, 8, 8), measure_effect=False)
    swept, plain = (
        host.quantize(model, W3A8, target_modules="img_mod, txt_mod", calibration=c) for c in (calibration, None)
    )
    assert layer_error(swept, model) < 0.4 * layer_error(plain, model)


@pytest.mark.parametrize("with_clip", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_flux_gains_on_other_prompts_and_guidances(folder, with_clip, monkeypatch):
    flux = host.load_stock(families.write(auto.family(), folder / "diffusion_models" / "flux.safetensors"))
    clip = auto.load_clip(auto.write_clip(folder))
    rules = host.rules(("*_attn, *_mlp, single_blocks", "keep"), ("img_mod, txt_mod", W3A8))
    inputs = {"rules": rules, "clip": clip} if with_clip else {"rules": rules}

    def run(model):
        for text, guidance in zip(
            host.pack_module("host.jobs.auto.runners").shipped("held_out"), (1.0, 2.7, 30.0), strict=False
        ):
            host.sample(model, positive=nodes_flux.FluxGuidance.execute(auto.encoded(clip, text), guidance)[0], steps=3)

    swept = auto.run(flux, **inputs)
    monkeypatch.setattr(host.pack_module("host.jobs.auto.source"), "embedder_of", lambda *_: None)
    host.use_folder(folder / "again")
    errors = [layer_error(result.model, flux, run) for result in (swept, auto.run(flux, **inputs))]
    assert errors[0] < 0.8 * errors[1]
    if with_clip:
        assert swept.calibration.layers["double_blocks.0.img_mod.lin"].inputs.samples == POINTS


def test_pooled_outputs_are_those_of_the_stock_node(folder):
    clip, texts = auto.load_clip(auto.write_clip(folder)), ["a fox", "a boat in the rain " * 30]
    with torch.inference_mode():
        pooled = host.pack_module("host.text_encoders").pooled_outputs(clip, texts)
    assert error(pooled, torch.cat([auto.encoded(clip, text)[0][1]["pooled_output"] for text in texts])) < 1e-4
