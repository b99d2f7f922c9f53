"""`save_quantized` and `load_prequantized` on whole models."""

import producers
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from toy import ONE_OF_EACH, Toy
from transformers import Gemma3ForCausalLM, Gemma3TextConfig, LlamaConfig, LlamaForCausalLM

from quant_core import QuantError, QuantizeConfig, load_prequantized, save_quantized
from quant_core.tensor import is_packed

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
MODELS = {
    "llama": lambda: LlamaForCausalLM(LlamaConfig(**SIZES)),
    "gemma": lambda: Gemma3ForCausalLM(Gemma3TextConfig(**SIZES)),
}


@pytest.mark.parametrize("method", ONE_OF_EACH)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("head", ["quantized", "still tied"])
def test_a_language_model_comes_back_the_same_on_the_meta_device(name, method, head, tmp_path):
    model, tokens = MODELS[name]().eval(), torch.tensor([[5, 9, 1, 30]])
    targets = ["*_proj", "lm_head"] if head == "quantized" else None
    QuantizeConfig(method, target_modules=targets).quantize_model(model)
    path = save_quantized(model, tmp_path / "m.safetensors")
    with torch.device("meta"):
        loaded = load_prequantized(MODELS[name]().eval(), path)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    assert not is_packed(loaded.model.embed_tokens.weight) and is_packed(loaded.model.layers[0].mlp.up_proj.weight)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (head != "quantized")


def test_float_weights_that_lie_misaligned_in_a_file_give_the_same_output_after_saving(tmp_path):
    """A CPU's product with one token rounds by the weight's alignment, which in a mapped file is arbitrary."""
    model, x = Toy(), torch.randn(1, 256)
    save_file({"0": torch.zeros(1), **model.state_dict()}, tmp_path / "float.safetensors")
    model.load_state_dict(load_file(tmp_path / "float.safetensors"), strict=False, assign=True)
    assert model.blocks[0].down.weight.data_ptr() % 64
    QuantizeConfig("int8", target_modules=["up"]).quantize_model(model)
    assert model.blocks[0].down.weight.data_ptr() % 64 == 0
    loaded = load_prequantized(Toy(), save_quantized(model, tmp_path / "m.safetensors"))
    assert torch.equal(loaded(x), model(x))


def test_save_pretrained_leads_to_save_quantized(tmp_path):
    with pytest.raises(QuantError, match="save_quantized"):
        QuantizeConfig("int8").quantize_model(MODELS["llama"]()).save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


def test_a_buffer_that_nothing_can_compute_is_named_before_the_model_changes(tmp_path):
    path = save_quantized(QuantizeConfig("int8").quantize_model(Toy()), tmp_path / "m.safetensors")
    with torch.device("meta"):
        model = Toy()
        model.blocks[1].register_buffer("mask", torch.ones(4), persistent=False)
    with pytest.raises(QuantError, match=r"blocks\.1\.mask.*meta device"):
        load_prequantized(model, path)
    assert model.blocks[0].up.weight.is_meta
    model.blocks[1].mask = torch.ones(4)
    assert is_packed(load_prequantized(model, path).blocks[0].up.weight)


def test_what_cannot_be_saved_leaves_the_folder_as_it_was(tmp_path):
    model, path = QuantizeConfig("int8").quantize_model(Toy()), tmp_path / "m.safetensors"
    path.write_bytes(b"mine")
    for wrong, cause in ((model, "exists"), (model.state_dict(), "module"), (Toy().to("meta"), "meta")):
        with pytest.raises(QuantError, match=cause):
            save_quantized(wrong, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"mine"
    assert save_quantized(model, str(path), {"by": "me"}, overwrite=True).stat().st_size > 1000


@pytest.mark.parametrize(
    ("key", "loads"), [("old.down.weight", True), ("step", True), ("blocks.0.up.smooth", False), ("old.scale", False)]
)
def test_an_unused_tensor_is_a_note_unless_a_weight_may_need_it(key, loads, tmp_path, caplog):
    config, x = QuantizeConfig("int8"), torch.randn(2, 256)
    model = config.quantize_model(Toy())
    tensors, metadata = config.flatten_state_dict(model.state_dict())
    save_file(tensors | {key: torch.ones(4, 4)}, tmp_path / "m.safetensors", metadata)
    if loads:
        assert torch.equal(load_prequantized(Toy(), tmp_path / "m.safetensors")(x), model(x)) and key in caplog.text
    else:
        with pytest.raises(QuantError, match=key):
            load_prequantized(Toy(), tmp_path / "m.safetensors")


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
@pytest.mark.parametrize("stored", [(24, 2, 4, 4), (8, 96)])
def test_a_shape_that_the_container_folded_is_restored(kind, stored, tmp_path):
    model = nn.Sequential(nn.Conv3d(3, 8, (2, 4, 4), bias=False))
    expected = producers.write_gguf(tmp_path / "m.gguf", {"0.weight": torch.randn(stored)}, {"0.weight": kind})
    loaded = load_prequantized(model, tmp_path / "m.gguf")[0].weight
    assert torch.equal(loaded, expected["0.weight"].view(8, 3, 2, 4, 4))
