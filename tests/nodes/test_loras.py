import gc
import itertools

import comfy.hooks
import host
import loras
import pytest
import torch
from toy import MAIN_METHODS, METHODS, ONE_OF_EACH, WEIGHT_ONLY, error

import quant_core


def effect(model, lora, strength=1.0):
    return host.sample(loras.apply(model, lora, strength)) - host.sample(model)


@pytest.mark.parametrize("method", WEIGHT_ONLY)
def test_a_lora_changes_the_sample_as_it_does_after_dequantize_once(flux, method):
    model, lora = host.quantize(flux, method), loras.make(flux)
    assert error(effect(model, lora), effect(host.dequantize(model), lora)) < 1e-3


@pytest.mark.parametrize("kind", loras.KINDS)
@pytest.mark.parametrize("method", ONE_OF_EACH)
@pytest.mark.quick("int8_w8a8|nf4")
def test_every_kind_of_patch_applies(flux, method, kind):
    model, lora = host.quantize(flux, method), loras.make(flux, kind, size=0.2)
    wanted = effect(host.dequantize(model), lora, 0.7)
    assert wanted.norm() > 1e-3 * host.sample(model).norm()
    assert error(effect(model, lora, 0.7), wanted) < (0.2 if method.endswith("w8a8") else 1e-3)


@pytest.mark.parametrize("kinds", list(itertools.permutations(["lora", "dora", "qkv_slice"])))
def test_a_stack_applies_in_order(flux, kinds):
    model = host.quantize(flux, "bitsandbytes_nf4")
    stacked = model
    for seed, kind in enumerate(kinds):
        stacked = loras.apply(stacked, loras.make(flux, kind, size=0.3, seed=seed), -0.8)
    plain = host.dequantize(stacked)
    assert plain.patches == stacked.patches
    assert error(host.sample(stacked) - host.sample(model), host.sample(plain) - host.sample(model)) < 1e-3


def test_loras_join_into_one_pair_beside_the_packed_product(flux, monkeypatch):
    model = host.quantize(flux)
    for seed in range(4):
        model = loras.apply(model, loras.make(flux, seed=seed))
    monkeypatch.setattr(quant_core.tensor.QuantCoreLayout, "dequantize", lambda *a: pytest.fail("decoded"))
    host.sample(model)
    adapter = model.model.diffusion_model.single_blocks[0].linear1.adapter
    assert not adapter.dense and adapter.down.shape == (4 * 8, 256)


def test_lokrs_run_beside_the_packed_product_where_comfy_kitchen_can(flux, monkeypatch):
    pytest.importorskip("comfy_kitchen.adapters", reason="this comfy-kitchen lacks it; `dev.py drift` runs it")
    model = stacked = host.quantize(flux, "bitsandbytes_nf4")
    for seed, kind in enumerate(("lokr", "lora", "lokr_low_rank")):
        stacked = loras.apply(stacked, loras.make(flux, kind, size=0.2, seed=seed), -0.8)
    wanted = host.sample(host.dequantize(stacked)) - host.sample(model)
    monkeypatch.setattr(quant_core.tensor.QuantCoreLayout, "dequantize", lambda *a: pytest.fail("decoded"))
    assert error(host.sample(stacked) - host.sample(model), wanted) < 1e-3


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.quick(MAIN_METHODS)
def test_any_share_of_resident_weights_gives_the_same_output(flux, method):
    model = host.quantize(flux, method)
    patched = loras.apply(loras.apply(model, loras.make(flux)), loras.make(flux, "bias"))
    nothing = [loras.apply(model, loras.make(flux, size=0)), model.clone()]
    nothing[1].add_patches({key: patches[0][1] for key, patches in patched.patches.items()}, 0.0)
    base, expected = host.sample(model), host.sample(patched)
    for share in (0, 0.5, 1):
        with host.resident(share):
            assert torch.equal(host.sample(patched), expected)
            assert all(torch.equal(host.sample(other), base) for other in nothing)


@pytest.mark.parametrize("method", ONE_OF_EACH)
def test_the_global_random_state_does_not_matter(flux, method):
    lora, results = loras.make(flux), []
    for seed in (1, 2):
        torch.manual_seed(seed)
        results.append(host.sample(loras.apply(host.quantize(loras.apply(flux, lora), method), lora)))
    assert torch.equal(*results)


def test_float_int8_and_4_bit_models_can_take_turns(flux):
    models = [flux, host.quantize(flux), host.quantize(flux, "fouroversix_nvfp4")]
    models += [loras.apply(model, loras.make(flux, seed=seed)) for seed, model in enumerate(models)]
    expected = [host.sample(model) for model in models]
    assert len({result.numpy().tobytes() for result in expected}) == 6
    for first, second in itertools.permutations(range(6), 2):
        for index in (first, second):
            assert torch.equal(host.sample(models[index]), expected[index])


@pytest.mark.parametrize("share", [0.5, 1])
def test_quantizing_ignores_whichever_clone_is_loaded(flux, share):
    lora = loras.make(flux, size=0.5)
    patched = loras.apply(loras.apply(flux, lora), loras.make(flux, "bias"))
    expected = [host.sample(host.quantize(model, exclude_modules="linear2")) for model in (flux, patched)]
    for model, wanted in zip((flux, patched), expected, strict=True):
        with host.resident(share):
            host.sample(patched)
        assert patched.backup
        assert torch.equal(host.sample(host.quantize(model, exclude_modules="linear2")), wanted)


@pytest.mark.parametrize("kind", ["lora", "lokr", "bias"])
@pytest.mark.parametrize("method", ONE_OF_EACH)
def test_a_hook_lora_acts_only_while_it_is_hooked(flux, method, kind):
    model = loras.apply(host.quantize(flux, method, exclude_modules="linear2"), loras.make(flux, seed=5))
    tensors = loras.tensors_for(flux, kind, size=0.3)
    before, base, expected = (
        host.sample(flux),
        host.sample(model),
        host.sample(loras.apply(model, loras.write(tensors), 0.5)),
    )
    hooks = comfy.hooks.create_hook_lora(tensors, 0.5, 0)
    hooked = comfy.hooks.set_hooks_for_conditioning(host.conditioning(), hooks)
    assert error(host.sample(model, positive=hooked) - base, expected - base) < 1e-3
    assert torch.equal(host.sample(model), base) and torch.equal(host.sample(flux), before)


def test_a_new_seed_prompt_or_strength_does_no_work_and_memory_stays_flat(flux, monkeypatch):
    def live_bytes():
        gc.collect()
        tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if t.is_cpu}.values())

    model, lora, sizes = host.quantize(flux), loras.make(flux), []
    monkeypatch.setattr(quant_core.backends.Method, "pack", lambda *args: pytest.fail("quantized again"))
    monkeypatch.setattr("comfy.sd.load_diffusion_model_state_dict", lambda *a, **k: pytest.fail("loaded again"))
    for number in range(20):
        prompt = [[torch.randn(1, 8, 256), {"pooled_output": torch.randn(1, 768)}]]
        host.sample(loras.apply(model, lora, 1 + number / 20), seed=number, positive=prompt)
        if number in (2, 19):
            sizes.append(live_bytes())
    assert sizes[1] <= sizes[0]


def test_a_lora_of_the_wrong_shape_is_logged_and_skipped_as_on_a_float_model(flux, caplog):
    name = "diffusion_model.single_blocks.0.linear1"
    lora = loras.write({f"{name}.lora_up.weight": torch.ones(100, 4), f"{name}.lora_down.weight": torch.ones(4, 256)})
    for model in (flux, host.quantize(flux)):
        caplog.clear()
        assert not effect(model, lora).any()
        assert f"ERROR lora {name}.weight" in caplog.text


@pytest.mark.parametrize("method", ["comfy_kitchen_int8_w8a8", "bitsandbytes_nf4"])
def test_a_lora_that_widens_a_packed_layer_takes_it_to_float(flux, method):
    """As Flux's Canny LoRA does. The model sees from that layer's width that it is to take a second picture."""
    name, canny = "diffusion_model.img_in", host.conditioning(concat_latent_image=torch.ones(1, 16, 8, 8))
    parts = {"lora_up.weight": torch.randn(256, 4) / 8, "lora_down.weight": torch.randn(4, 128) / 8}
    parts |= {"reshape_weight": torch.tensor([256, 128]), "diff_b": torch.randn(256) / 8}
    lora = loras.write({f"{name}.{part}": value for part, value in parts.items()})
    model = host.quantize(flux, method, protect_sensitive=False, target_modules="img_in")
    base, late = host.sample(model), loras.apply(model, lora)
    expected = host.sample(loras.apply(host.dequantize(model), lora), positive=canny)
    assert error(expected, base) > 0.05
    for share in (0, 1):
        with host.resident(share):
            assert error(host.sample(late, positive=canny), expected) < 1e-4
    # While it is loaded, other nodes still see the packed layer and the LoRA.
    assert late.get_key_patches()[f"{name}.weight"][0][0].shape == (256, 64)
    assert error(host.sample(host.dequantize(late), positive=canny), expected) < 1e-4
    # The merged layer is saved in the source's bfloat16.
    assert error(host.sample(host.load_stock(host.save(late)), positive=canny), expected) < 2**-8
    assert torch.equal(host.sample(model), base)
    for protect in (True, False):
        early = host.quantize(loras.apply(flux, lora), protect_sensitive=protect)
        assert early.model.diffusion_model.img_in.weight.shape == (256, 128)
