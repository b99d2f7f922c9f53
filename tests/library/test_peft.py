"""Quantized models with PEFT's adapters, and their sizes."""

import copy

import accelerate
import peft
import pretrained
import pytest
import torch
from diffusers.utils import convert_state_dict_to_diffusers
from pretrained import TOKENS, lora_config, output, packed, same_bytes, saved
from toy import error

import quant_core
from quant_core import QuantError, QuantizeConfig
from quant_core.integrations.diffusers import QuantCoreConfig
from quant_core.tensor import true_bytes

WEIGHT_ONLY_4_BITS = QuantizeConfig("w4a8", backend_config_kwargs={"float_activations": True})
"""With rounded activations, any small change to a layer's input also changes their rounding noise."""


def loaded(model, folder, method=WEIGHT_ONLY_4_BITS):
    return type(model).from_pretrained(saved(model, folder / "float"), quantization_config=QuantCoreConfig(method))


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("kind", ["lora", "dora", "loha", "ia3"])
@pytest.mark.quick("lora|dora-False")
def test_a_merge_keeps_the_adapters_effect_at_4_bits(kind, safe_merge, tmp_path):
    model, targets = loaded(pretrained.llama(layers=1), tmp_path), ["q_proj", "v_proj", "down_proj"]
    config = {
        "lora": lora_config(*targets),
        "dora": lora_config(*targets, use_dora=True),
        "loha": peft.LoHaConfig(r=4, alpha=1, target_modules=targets, init_weights=False),
        "ia3": peft.IA3Config(target_modules=targets, feedforward_modules=["down_proj"], init_ia3_weights=False),
    }[kind]
    without, size = output(model), model.get_memory_footprint()
    adapted = peft.get_peft_model(model, config).eval()
    effect = output(adapted) - without
    merged = adapted.merge_and_unload(safe_merge=safe_merge)
    assert effect.norm() > 1e-3 * without.norm() and error(output(merged) - without, effect) < 0.01
    assert kind in ("ia3", "dora") or merged.get_memory_footprint() < 1.2 * size
    assert torch.equal(output(type(merged).from_pretrained(saved(merged, tmp_path / "merged"))), output(merged))


def test_a_pipeline_fuses_and_unfuses_a_lora(tmp_path):
    pipeline = pretrained.flux_pipeline()
    donor = copy.deepcopy(pipeline.transformer)
    donor.add_adapter(lora_config("to_q", "to_v", "proj_mlp"))
    pipeline.save_lora_weights(tmp_path, convert_state_dict_to_diffusers(peft.get_peft_model_state_dict(donor)))
    model = pipeline.transformer = loaded(pipeline.transformer, tmp_path)
    original = copy.deepcopy(model)
    pipeline.load_lora_weights(tmp_path / "pytorch_lora_weights.safetensors")
    effect = output(model) - output(original)
    pipeline.fuse_lora(components=["transformer"])
    assert effect.any() and error(output(model) - output(original), effect) < 0.01
    pipeline.unfuse_lora(components=["transformer"])
    pipeline.unload_lora_weights()
    assert same_bytes(model, original)


def test_an_adapter_trains_and_is_saved_and_loaded_by_transformers(tmp_path):
    model = loaded(pretrained.llama(layers=1), tmp_path, "w4a8")
    base = copy.deepcopy(model)
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"]))
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(model(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    base.load_adapter(str(saved(model, tmp_path / "adapter")))
    assert torch.equal(output(base), output(model))


def test_an_adapters_own_matrices_are_never_quantized():
    config = peft.LoraConfig(r=256, target_modules=["q_proj"], modules_to_save=["o_proj"])
    model = QuantizeConfig("int8").quantize_model(peft.get_peft_model(pretrained.llama(layers=1), config))
    assert not [key for key in packed(model) if "lora_" in key or "modules_to_save" in key]
    assert [key for key in packed(model) if "q_proj.base_layer" in key]


def test_a_tied_head_stays_tied_and_the_sizes_agree():
    model, config = pretrained.llama(), QuantizeConfig("int8")
    estimate = quant_core.estimate_size(model, config)
    config.quantize_model(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert estimate == sum(map(true_bytes, model.parameters())) == model.get_memory_footprint(return_buffers=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_accelerate_writes_a_loaded_model_to_disk_as_its_decoded_values(dtype, tmp_path):
    model = WEIGHT_ONLY_4_BITS.quantize_model(pretrained.llama().to(dtype))
    expected = output(model)
    accelerate.dispatch_model(model, pretrained.device_map(model, {"model.layers.1": "disk"}), offload_dir=tmp_path)
    assert model.model.layers[1].mlp.up_proj.weight.is_meta
    assert error(output(model), expected) < (1e-3 if dtype == torch.float32 else 0.02)


def test_group_offload_to_disk_raises_and_writes_no_quantized_weight(tmp_path):
    model = QuantizeConfig("int8").quantize_model(pretrained.flux())
    with pytest.raises(QuantError, match="device_map"):
        model.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
    assert not list(tmp_path.iterdir())
