"""The folders that `save_pretrained` writes, through Load Prequantized."""

import encoders
import host
import pretrained
import pytest
import torch
import transformers
from pretrained import saved
from toy import error

from quant_core.integrations.diffusers import QuantCoreConfig
from quant_core.tensor import is_packed


def count_packed(model):
    return sum(map(is_packed, model.state_dict().values()))


@pytest.mark.parametrize("with_lora", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_diffusion_model(with_lora, folder):
    models, source = folder / "diffusion_models", pretrained.flux(pooled=768)
    model = source.from_pretrained(saved(source, folder / "float"), quantization_config=QuantCoreConfig("w4a8"))
    if with_lora:
        model.add_adapter(pretrained.lora_config("to_q", "proj_mlp"))
        model.fuse_lora()
        model.unload_lora()
    saved(model, models / "sharded", max_shard_size="1MB")
    saved(model, models / "single")
    saved(model.dequantize(), models / "decoded")
    loaded = host.load_prequantized("sharded")
    assert count_packed(loaded.model) >= 10
    expected = host.sample(host.load_stock("decoded/diffusion_pytorch_model.safetensors"))
    assert error(host.sample(loaded), expected) < 0.01
    with pytest.raises(KeyError, match="Load Prequantized"):  # It would take the codes for weights.
        host.load_stock("single/diffusion_pytorch_model.safetensors")


@pytest.mark.slow
def test_the_trained_t5(folder):
    model = transformers.T5EncoderModel.from_pretrained("google-t5/t5-base", quantization_config=QuantCoreConfig())
    saved(model, folder / "clip" / "t5", max_shard_size="100MB")
    clip, tokens = encoders.load(["t5"], "stable_audio"), torch.tensor([[5, 17, 300, 41, 9]])
    assert count_packed(clip.cond_stage_model) == count_packed(model) == 60
    assert error(encoders.run(clip), model(tokens).last_hidden_state) < 0.05
