"""A saved file keeps the whole effect of a LoRA, wherever the LoRA came in."""

import gc
import weakref

import encoders
import families
import host
import loras
import pytest
import torch
from safetensors.torch import load_file
from toy import METHODS, RUNGS, error

from quant_core import QuantError, iter_dequantized
from quant_core.cli import main
from quant_core.tensor import is_packed, to_float

KEY = "single_blocks.0.linear1.weight"


def save(model):
    ui = host.run("SaveQuantized", model=model).ui
    return ui["files"][0]["filename"], ui["text"][0]


def weights_in(folder, name):
    tensors = iter_dequantized(folder / "diffusion_models" / name)
    return torch.cat([value.float().flatten() for key, value in sorted(tensors) if value.ndim == 2])


def share_kept(got, wanted):
    return (got.flatten() @ wanted.flatten() / wanted.square().sum()).item()


def change_of(flux, lora):
    """What the stock loader's LoRA adds to the float weights."""
    patched, tensors = loras.apply(flux, lora), flux.model.diffusion_model.state_dict(prefix="diffusion_model.")
    return torch.cat([
        (patched.patch_weight_to_device(key, return_weight=True) - value).flatten()
        for key, value in sorted(tensors.items())
        if value.ndim == 2
    ])  # fmt: skip


def quantized_by(node, flux, method):
    if node == "LoadAndQuantize":
        return host.run(node, model_name="flux.safetensors", method={"method": method})[0]
    return host.quantize(flux, method)


@pytest.mark.parametrize("method", [*RUNGS.values(), "comfy_kitchen_int8_w8a8", "fouroversix_nvfp4"])
@pytest.mark.parametrize("node", ["QuantizeModel", "LoadAndQuantize"])
@pytest.mark.quick("QuantizeModel.*w3a8|LoadAndQuantize.*w8a8")
def test_a_lora_after_the_node_is_rounded_once_from_the_source(flux, folder, node, method):
    model, lora = quantized_by(node, flux, method), loras.make(flux)
    wanted, plain = change_of(flux, lora), host.save(model)
    name, text = save(loras.apply(model, lora))
    assert "once" in text and host.load_prequantized(name).model_size() == host.load_prequantized(plain).model_size()
    assert 0.95 < share_kept(weights_in(folder, name) - weights_in(folder, plain), wanted) < 1.05


def test_it_is_the_file_that_the_loras_before_the_node_give_and_the_source_is_not_held(flux, folder):
    first, second, calibration = loras.make(flux), loras.make(flux, "dora", seed=1), host.calibrate(flux)
    source = host.load_stock("flux.safetensors")
    model = host.quantize(loras.apply(source, first), RUNGS[4], calibration=calibration)
    network = weakref.ref(source.model)
    del source
    gc.collect()
    assert network() is None
    before = host.quantize(loras.apply(loras.apply(flux, first), second), RUNGS[4], calibration=calibration)
    names = host.save(loras.apply(model, second)), host.save(before)
    assert error(*(weights_in(folder, name) for name in names)) < 1e-3


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.quick("w3a8|8da4w")
def test_without_the_source_the_lora_stays_unrounded_in_a_guarded_file(flux, folder, method):
    plain, lora = host.save(host.quantize(flux, method)), loras.make(flux)
    patched = loras.apply(host.load_prequantized(plain), lora)
    name, text = save(patched)
    assert "unquantized" in text and error(host.sample(host.load_prequantized(name)), host.sample(patched)) < 1e-5
    assert share_kept(weights_in(folder, name) - weights_in(folder, plain), change_of(flux, lora)) > 0.99
    with pytest.raises(KeyError, match="Load Prequantized"):
        host.load_stock(name)
    path = folder / "diffusion_models" / name
    assert main(["dequantize", str(path), str(path.with_name("float.safetensors"))]) == 0
    assert torch.equal(weights_in(folder, "float.safetensors"), weights_in(folder, name))


def test_a_file_with_a_lora_takes_another_and_is_never_rounded_again(flux, folder, capsys):
    model = host.load_prequantized(host.save(host.quantize(flux, "bitsandbytes_nf4")))
    first, second = loras.make(flux), loras.make(flux, "qkv_slice", seed=1)
    expected = host.sample(loras.apply(loras.apply(model, first), second))
    name = host.save(loras.apply(host.load_prequantized(host.save(loras.apply(model, first))), second))
    assert error(host.sample(host.load_prequantized(name)), expected) < 1e-5
    path = folder / "diffusion_models" / name
    assert main(["quantize", str(path), "--requantize", "--method", "w4a8", "--dry-run"]) == 1
    assert "LoRA" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["lokr", "dora", "diff"])
@pytest.mark.quick("dora")
def test_without_the_source_other_patches_are_saved_in_float(flux, folder, kind):
    plain, lora = host.save(host.quantize(flux, RUNGS[3])), loras.make(flux, kind)
    patched = loras.apply(host.load_prequantized(plain), lora)
    wanted = patched.patch_weight_to_device(f"diffusion_model.{KEY}", return_weight=True)
    name, text = save(patched)
    assert "unquantized" in text and error(load_file(folder / "diffusion_models" / name)[KEY].float(), wanted) < 3e-3


@pytest.mark.parametrize("change", ["deleted", "replaced"])
def test_a_source_that_is_no_longer_the_same_is_not_used(flux, folder, change):
    path = folder / "diffusion_models" / "source.safetensors"
    model = host.quantize(host.load_stock(families.write(families.flux(), path)), RUNGS[4])
    patched = loras.apply(model, loras.make(flux))
    gc.collect()
    tensors = {key: value * 1.5 for key, value in load_file(path).items()}
    path.unlink()
    if change == "replaced":
        loras.save_file(tensors, path)
    name, text = save(patched)
    assert "unquantized" in text and error(host.sample(host.load_prequantized(name)), host.sample(patched)) < 1e-5


def test_a_source_from_dequantize_once_is_not_rounded_back_onto_its_grid(flux):
    source = host.dequantize(host.quantize(flux, "bitsandbytes_nf4"))
    assert "unquantized" in save(loras.apply(host.quantize(source, "bitsandbytes_nf4"), loras.make(flux)))[1]


def test_the_stock_save_node_rounds_from_the_source_or_refuses(flux, folder):
    model, lora = host.quantize(flux), loras.make(flux, size=0.002)
    with torch.inference_mode():
        after, before = (
            each.model_state_dict_for_saving(prefix="diffusion_model.")
            for each in (loras.apply(model, lora), host.quantize(loras.apply(flux, lora)))
        )
    assert torch.equal(after[KEY], before[KEY])
    with pytest.raises(QuantError, match="Save Quantized Model"):
        loras.apply(host.load_prequantized(host.save(model)), lora).model_state_dict_for_saving(
            prefix="diffusion_model."
        )


@pytest.mark.parametrize("name", ["clip_l", pytest.param("qwen3", marks=pytest.mark.slow)])
@pytest.mark.parametrize("has_source", [True, False])
def test_a_text_encoder_keeps_its_lora(name, has_source, folder, monkeypatch):
    encoder = encoders.ENCODERS[name]
    file = encoder.write(encoder.tensors(monkeypatch), folder / "clip" / "float.safetensors")
    clip = encoders.quantize(encoders.load_stock([file], encoder.type), RUNGS[3])[0]
    clip = clip if has_source else encoders.load(encoders.save(clip), encoder.type)
    weights = {key: weight for key, weight in clip.cond_stage_model.named_parameters() if is_packed(weight)}
    pairs = {
        key: (torch.randn(len(w), 4) / 50, torch.randn(4, w.shape[1]) * to_float(w, torch.float32).std())
        for key, w in weights.items()
    }
    patched, lora_patch = clip.clone(), host.pack_module("host.runtime.adapters").lora_patch
    patched.add_patches({key: lora_patch(*pair)[1] for key, pair in pairs.items()})
    ui = host.run("SaveQuantizedTextEncoder", clip=patched).ui
    assert ("once" if has_source else "unquantized") in ui["text"][0]
    loaded = encoders.load([ui["files"][0]["filename"]], encoder.type).patcher
    got = [
        loaded.patch_weight_to_device(key, return_weight=True) - to_float(w, torch.float32)
        for key, w in weights.items()
    ]
    wanted = [up @ down for up, down in pairs.values()]
    assert 0.95 < share_kept(*(torch.cat([part.flatten() for part in parts]) for parts in (got, wanted))) < 1.05


def test_the_same_model_made_again_is_not_saved_twice(flux, folder):
    names = [host.save(host.quantize(flux, method)) for method in (RUNGS[4], RUNGS[3], RUNGS[4])]
    assert names[0] == names[2] != names[1] and len(list(folder.rglob("saved*"))) == 2
