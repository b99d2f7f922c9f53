"""Calibrate and Compare Models see every layer, and follow a given schedule."""

import comfy.ops
import comfy.samplers
import host
import pytest
import torch

from quant_core import QuantError

FUSED = "double_blocks.0.img_mlp.2"


@pytest.fixture
def fused(flux):
    """A stock int8 model with an MLP that calls ComfyUI's fused product, as MiniMax H3's does, and later Wan's."""

    class FusedMlp(torch.nn.Sequential):
        def forward(self, x):
            return comfy.ops.linear_input_act(self[2], self[0](x), "gelu_tanh")

    model = host.load_stock(host.save(host.quantize(flux)))
    model.model.diffusion_model.double_blocks[0].img_mlp.__class__ = FusedMlp
    calls = []
    with model.model.diffusion_model.get_submodule(FUSED).register_forward_hook(lambda *_: calls.append(1)):
        host.sample(model)
    assert not calls
    return model


def test_calibrate_sees_a_fused_layer(flux, fused):
    before = comfy.ops.linear_input_act
    got, wanted = (host.calibrate(model).layers[FUSED].inputs for model in (fused, flux))
    assert (
        got.samples == wanted.samples and (got.covariance - wanted.covariance).norm() < 0.05 * wanted.covariance.norm()
    )
    assert comfy.ops.linear_input_act is before


def test_compare_sees_a_fused_layer(flux, fused):
    sampling = host.pack_module("host.jobs.sampling").Sampling(**host.sampler_inputs())
    with torch.inference_mode():
        assert 0 < host.pack_module("host.jobs.compare").compare(flux, fused, sampling, None).layer_errors[FUSED] < 0.05


def schedule(model, steps):
    return comfy.samplers.calculate_sigmas(model.get_model_object("model_sampling"), "simple", steps)


def test_a_whole_schedule_is_the_same_as_its_steps(flux):
    assert host.calibrate(flux, sigmas=schedule(flux, 3), steps=1).digest() == host.calibrate(flux, steps=3).digest()
    model = host.quantize(flux)
    pictures = (
        host.run("CompareModels", reference=flux, model=model, **host.sampler_inputs(**inputs))[1]
        for inputs in ({"sigmas": schedule(flux, 3)}, {"steps": 3})
    )
    assert torch.equal(*pictures)


@pytest.mark.parametrize("part", [slice(0, 3), slice(2, None)])
def test_only_the_given_noise_levels_are_run(flux, part):
    levels, sigmas = set(), schedule(flux, 5)[part]

    def note(model, call):
        levels.add(call["timestep"][0].item())
        return model(call["input"], call["timestep"], **call["c"])

    flux.set_model_unet_function_wrapper(note)
    host.calibrate(flux, sigmas=sigmas)
    host.run("CompareModels", reference=flux, model=flux, **host.sampler_inputs(sigmas=sigmas))
    assert levels == set(sigmas[:-1].tolist())


def test_a_schedule_without_a_step_is_refused(flux):
    with pytest.raises(QuantError, match="sigmas"):
        host.calibrate(flux, sigmas=torch.ones(1))
