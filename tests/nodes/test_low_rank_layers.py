"""`low_rank` inside ComfyUI: in Auto Quantize's plan, under LoRAs, and in a file."""

import auto
import comfy.hooks
import families
import host
import loras
import pytest
import torch
from auto import GIB
from modulation import H3, QWEN, QWEN_MODULATION, QWEN_TIME, embedder_lora, layer_error, outputs_seen, smooth_qwen
from safetensors.torch import load_file
from toy import LOW_RANK, error

from quant_core import QuantError

W4A8 = "comfy_kitchen_int4_w4a8"
MLP = "transformer_blocks.0.img_mlp.net.2"


def at_4_bits(model, **inputs):
    """Auto Quantize on the modulation and one MLP, at the size that W4A8 gives them."""
    rules = host.rules(("txt_mlp, attn", "keep"))
    size = host.quantize(model, W4A8, rules=rules).model_size()
    return auto.run(model, **{"size_gb": size / GIB, "rules": rules, **QWEN, **inputs})


def only_low_rank(model):
    rules = host.rules(("attn, img_mlp, txt_mlp", "keep"), ("img_mod, txt_mod", LOW_RANK))
    return auto.run(model, rules=rules, **QWEN).model


@pytest.mark.parametrize("inputs", [{}, {"positive": host.conditioning()}], ids=["without data", "calibrated"])
def test_the_plan_takes_it_and_gives_the_bytes_to_the_other_layers(inputs):
    model = smooth_qwen()
    result = at_4_bits(model, **inputs)
    assert {result.methods[name] for name in QWEN_MODULATION} == {LOW_RANK} and not result.stock
    assert result.methods[MLP] in ("comfy_kitchen_int6_w6a8", "comfy_kitchen_int8_w8a8")
    assert layer_error(result.model, model) < 0.02 and at_4_bits(model, **inputs).is_hit


@pytest.mark.parametrize(
    ("make", "inputs"),
    [(families.narrow_qwen_image, {}), (smooth_qwen, {"stock_formats_only": True}), (smooth_qwen, {"size_gb": 0.0})],
    ids=["it measures worse", "stock formats", "int8 fits"],
)
def test_the_plan_leaves_it_out(make, inputs):
    assert LOW_RANK not in at_4_bits(make(), **inputs).methods.values()


def test_a_lora_on_such_a_layer_sees_the_whole_input():
    model, lora = smooth_qwen(), embedder_lora(QWEN_MODULATION[0], 0.3, rows=6 * 256)
    effects = [outputs_seen(loras.apply(each, lora)) - outputs_seen(each) for each in (only_low_rank(model), model)]
    assert error(*effects) < 1e-4


def test_a_lora_on_the_embedder_is_fitted_before_the_node_and_refused_after_it():
    model, lora = smooth_qwen(), embedder_lora(QWEN_TIME, 0.3)
    patched, result = loras.apply(model, lora), only_low_rank(model)
    assert layer_error(only_low_rank(patched), patched) < 0.01
    late = loras.apply(result, lora)
    for use in (outputs_seen, host.save, host.dequantize, host.quantize):
        with pytest.raises(QuantError, match="time embedder"):
            use(late)
    assert layer_error(loras.apply(result, lora, 0.01), loras.apply(model, lora, 0.01)) < 0.01


def test_quantize_model_follows_an_embedder_lora_that_its_calibration_lacks():
    model = smooth_qwen()
    calibration = host.calibrate(model, latent=(1, 16, 1, 8, 8), measure_effect=False, steps=1)
    patched = loras.apply(model, embedder_lora(QWEN_TIME, 0.3))
    result = host.quantize(patched, LOW_RANK, target_modules="img_mod, txt_mod", calibration=calibration)
    assert layer_error(result, patched) < 0.01


def test_a_hook_lora_on_the_embedder_is_refused_too():
    result, tensors = only_low_rank(smooth_qwen()), embedder_lora(QWEN_TIME, 0.3)
    hooks = comfy.hooks.create_hook_lora(load_file(host.folder_paths.get_full_path("loras", tensors)), 1.0, 0.0)
    with pytest.raises(QuantError, match="time embedder"):
        host.sample(result, latent=(1, 16, 1, 8, 8), positive=host.conditioning(hooks=hooks))


def test_minimax_h3_is_saved_with_a_lora_loaded_streamed_and_guarded(folder):
    def sample(model):
        return families.sample(model, H3)

    h3 = host.load_stock(families.write(H3, folder / "diffusion_models" / "h3.safetensors"))
    result = auto.run(h3, size_gb=auto.size_at(h3, 5) / GIB, latent_image=None)
    assert result.methods["blocks.0.adaln_proj.linear"] == LOW_RANK and layer_error(result.model, h3, sample) < 0.005
    name = host.save(result.model)
    loaded = host.load_prequantized(name)
    with host.resident(0.3):
        assert torch.equal(sample(loaded), sample(result.model))
    with pytest.raises(Exception, match="Load Prequantized"):
        host.load_stock(name)

    lora = embedder_lora("blocks.0.adaln_proj.linear", 0.3, rows=18 * 256)
    patched = auto.run(loras.apply(h3, lora), size_gb=auto.size_at(h3, 5) / GIB, latent_image=None).model
    assert layer_error(host.load_prequantized(host.save(patched)), loras.apply(h3, lora), sample) < 0.005
