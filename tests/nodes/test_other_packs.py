"""Other packs' loaders and step caches, rebuilt from how they work, around the quantize nodes."""

import functools
import gc
import types
import weakref
from unittest import mock

import comfy.model_patcher
import comfy.patcher_extension as extension
import host
import loras
import pytest
import torch
from toy import error

from quant_core import QuantError


def patch_each_key(patcher, device):
    patcher.patch_model(load_weights=False)
    for key in list(patcher.patches):
        patcher.patch_weight_to_device(key, device_to=device)
    for module in patcher.model.modules():
        module.comfy_patched_weights = True


def patch_at_each_step(patcher, device):
    patcher.patch_model(load_weights=False)
    for key in patcher.patches:
        layer = patcher.model.get_submodule(key.removesuffix(".weight"))
        layer.weight_function = [comfy.model_patcher.LowVramPatch(key, patcher.patches)]


def only_move(patcher, device):
    patcher.model.to(device)


@pytest.mark.parametrize("place", [patch_each_key, patch_at_each_step, only_move])
def test_a_lora_acts_once_under_a_loader_that_places_the_weights_itself(flux, place):
    model = host.quantize(flux, "bitsandbytes_nf4")
    models = [model, *(loras.apply(model, loras.make(flux, size=0.2, seed=seed)) for seed in range(2)), model]
    expected = list(map(host.sample, models))
    assert error(expected[1], expected[0]) > 1e-3
    host.management.unload_all_models()

    def partially_load(self, device_to, *args, **kwargs):
        if self.model.current_weight_patches_uuid != self.patches_uuid:
            self.unpatch_model(self.offload_device, unpatch_weights=True)
            place(self, device_to)
            self.model.device, self.model.current_weight_patches_uuid = device_to, self.patches_uuid
        return 0

    with mock.patch.object(comfy.model_patcher.ModelPatcher, "partially_load", partially_load):
        for each, wanted in zip(models, expected, strict=True):
            assert torch.equal(host.sample(each), wanted)


def every_other_step(network):
    """A `forward_orig` for the network that repeats its last result at every other call."""
    results = []

    def forward(self, *args, **kwargs):
        results.append(results[-1] if len(results) % 2 else type(self).forward_orig(self, *args, **kwargs))
        return results[-1].clone()

    return mock.patch.object(network, "forward_orig", types.MethodType(forward, network))


def as_closure(model):
    context = every_other_step(model.get_model_object("diffusion_model"))

    def wrapper(apply_model, call):
        with context:
            return apply_model(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)


def through_the_patcher(model):
    def wrapper(executor, *args, **kwargs):
        with every_other_step(model.model.diffusion_model):
            return executor(*args, **kwargs)

    model.add_wrapper(extension.WrappersMP.OUTER_SAMPLE, wrapper)


class Cache:
    def __init__(self, network):
        self.context = every_other_step(network)

    def stop(self, patcher):
        self.context.stop()


def as_callbacks(model):
    cache = Cache(model.model.diffusion_model)
    model.add_callback(extension.CallbacksMP.ON_PRE_RUN, functools.partial(lambda c, _: c.context.start(), cache))
    model.add_callback(extension.CallbacksMP.ON_CLEANUP, cache.stop)


def with_cache(model, attach):
    model = model.clone()
    attach(model)
    return model


@pytest.mark.parametrize("attach", [as_closure, through_the_patcher, as_callbacks])
def test_a_step_cache_before_the_node_acts_as_one_after_it_and_frees_the_float_model(flux, attach):
    source = host.load_stock("flux.safetensors")
    before, plain = host.quantize(with_cache(source, attach)), host.quantize(flux)
    network = weakref.ref(source.model.diffusion_model)
    del source
    gc.collect()
    assert network() is None
    expected = host.sample(with_cache(plain, attach), steps=4)
    assert not torch.equal(expected, host.sample(plain, steps=4))
    assert torch.equal(host.sample(before, steps=4), expected)


def test_the_input_keeps_its_step_cache(flux):
    cached = with_cache(flux, as_closure)
    expected = host.sample(cached, steps=4)
    host.quantize(cached)
    assert torch.equal(host.sample(cached, steps=4), expected)


def test_a_patch_that_holds_a_layers_forward_gets_the_quantized_one(flux):
    model = flux.clone()
    model.model_options["held"] = flux.model.diffusion_model.single_blocks[0].linear1.forward
    result = host.quantize(model)
    assert result.model_options["held"] == result.model.diffusion_model.single_blocks[0].linear1.forward


def in_a_class(network):
    class Local:
        def __call__(self):
            return network

    return Local()


@pytest.mark.parametrize("hold", [weakref.ref, in_a_class, lambda network: (block for block in [network])])
def test_a_patch_that_cannot_be_copied_is_refused(flux, hold):
    model, held = flux.clone(), hold(flux.model.diffusion_model)
    model.set_model_unet_function_wrapper(lambda apply_model, call: held)
    with pytest.raises(QuantError, match="after"):
        host.quantize(model)
