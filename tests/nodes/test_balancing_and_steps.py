"""Balanced columns and step weights, in a real ComfyUI."""

import math
from types import SimpleNamespace

import auto
import families
import host
import loras
import pytest
import torch
from safetensors.torch import load_file, save_file
from toy import error

from quant_core import QuantError
from quant_core.calibration.sweep import with_sweep
from quant_core.cli import main

INT8, W4A8 = "comfy_kitchen_int8_w8a8", "comfy_kitchen_int4_w4a8"
QUICK = {"effort": "quick", "latent_image": {"samples": torch.zeros(1, 16, 8, 8)}, "sigmas": torch.tensor([1, 0.5, 0])}


def uneven_flux(folder, family):
    """A Flux whose blocks have columns of two sizes, so that a lost or repeated input scale shows."""
    path = folder / "diffusion_models" / "uneven.safetensors"
    families.write(family, path)
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    for key, weight in tensors.items():
        if "_blocks." in key and weight.ndim == 2:
            weight[:, ::2] /= 4
    save_file(tensors, path)
    return host.load_stock(path.name)


def balanced(model, method=INT8, **inputs):
    return host.quantize(model, method, options={"balance_columns": True}, **inputs)


@pytest.mark.parametrize(("method", "most_error"), [(INT8, 0.02), (W4A8, 0.1)])
def test_a_balanced_model_is_saved_guarded_reopened_and_takes_a_lora(folder, method, most_error):
    flux = uneven_flux(folder, families.flux())
    model = balanced(flux, method)
    name, wanted, got = host.save(model), host.sample(flux), host.sample(model)
    assert error(got, wanted) < most_error
    with pytest.raises(Exception, match="Load Prequantized"):
        host.load_stock(name)
    reopened = host.load_prequantized(name)
    with host.resident(0.3):
        assert torch.equal(host.sample(reopened), got)
    assert error(host.sample(host.dequantize(reopened)), got) < 0.02

    lora = loras.make(flux, size=0.2)
    patched, effect = loras.apply(reopened, lora), host.sample(loras.apply(flux, lora)) - wanted
    with_lora = host.sample(patched)
    assert error(with_lora - got, effect) < 0.2
    assert error(host.sample(host.load_prequantized(host.save(patched))) - got, with_lora - got) < 0.1


def test_convert_names_the_balanced_columns_as_its_reason_to_refuse(flux, folder, capsys):
    path = folder / "diffusion_models" / host.save(balanced(flux))
    assert main(["convert", str(path), str(folder / "out.safetensors"), "--dialect", "comfyui"])
    assert "balanced columns" in capsys.readouterr().err


def test_publish_refuses_balanced_layers_and_dequantizes_those_that_it_leaves_out(folder):
    flux, clip = uneven_flux(folder, auto.family()), auto.load_clip(auto.write_clip(folder))

    def publish(model):
        return host.run("Publish", model=model, clip=clip, name="set", sizes="int8", **QUICK)

    with pytest.raises(QuantError, match="balance_columns"):
        publish(balanced(flux))
    publish(balanced(flux, target_modules="txt_in", protect_sensitive=False))
    assert auto.distance(host.load_stock("set/set-int8.safetensors"), flux, clip) < 0.03


def test_calibrate_weights_a_flow_models_steps_by_their_ratio_of_noise_to_signal(flux):
    sigmas, layer, seen = [1, 0.9, 0.5, 0.25], "double_blocks.0.img_mlp.0", []
    module = flux.model.diffusion_model.get_submodule(layer)
    with module.register_forward_pre_hook(lambda _, args: seen.append(args[0].flatten(0, -2).square().sum(0))):
        calibration = host.calibrate(flux, sigmas=torch.tensor([*sigmas, 0]), measure_effect=False)
    ratios = [60, *(sigma / (1 - sigma) for sigma in sigmas[1:])]  # The ratio is limited to 60.
    wanted = sum(math.sqrt(ratio / 60) * power for ratio, power in zip(ratios, seen, strict=True))
    assert error(calibration.layers[layer].inputs.covariance[0].diagonal(), wanted) < 1e-4


def test_the_sweep_gets_the_pooled_output_without_the_step_weights(flux):
    calibration = host.calibrate(flux, sigmas=torch.tensor([1, 0.5, 0.25, 0]), measure_effect=False)
    swept = with_sweep(calibration, host.pack_module("host.runtime.timesteps").embedder_of(flux, {}))
    pooled = swept.layers["double_blocks.0.img_mod.lin"].inputs.pooled
    assert error(pooled.float(), host.conditioning()[0][1]["pooled_output"].expand_as(pooled)) < 0.01


def test_compare_models_refuses_pictures_that_are_nan(flux):
    vae = SimpleNamespace(decode=lambda latent: torch.full((1, 8, 8, 3), math.nan))
    with pytest.raises(QuantError, match="VAE"):
        host.run("CompareModels", reference=flux, model=flux.clone(), vae=vae, **host.sampler_inputs(steps=1))
