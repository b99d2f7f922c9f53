"""A layer that takes two joined inputs of very different size stays in float."""

import copy

import pytest
import torch
from torch import nn
from toy import error

from quant_core import QuantizeConfig, QuantLinear, estimate_size


def joining(ratios, small=128):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in ratios))
    for layer, ratio in zip(model, ratios, strict=True):
        layer.weight.data[:, :small] /= ratio
    return model


def in_float(model):
    return [index for index, layer in enumerate(model) if not isinstance(layer, QuantLinear)]


@pytest.mark.parametrize("small", [51, 128, 205])
def test_it_stays_in_float_unless_it_is_named_and_the_output_shows_why(small):
    model, x = joining([40, 1, 1, 3], small), torch.randn(64, 256)
    x[:, :small] *= 40
    protected = QuantizeConfig("int8").quantize_model(copy.deepcopy(model))
    named = QuantizeConfig("int8", target_modules=list("0123")).quantize_model(copy.deepcopy(model))
    assert (in_float(protected), in_float(named)) == ([0], [])
    assert error(protected(x), model(x)) < 0.2 * error(named(x), model(x))
    assert estimate_size(model, QuantizeConfig("int8")) == sum(t.nbytes for t in protected.state_dict().values())


def test_past_a_few_percent_of_the_size_the_worst_are_protected_and_the_rest_named(caplog):
    ratios = [1] * 50
    ratios[3], ratios[10], ratios[20], ratios[41] = 8, 50, 30, 12
    assert in_float(QuantizeConfig("int8").quantize_model(joining(ratios))) == [10, 20]
    assert "41, 3 have" in caplog.text


def test_a_few_dead_or_large_columns_do_not_count():
    model = joining([1, 1])
    model[0].weight.data[:, :100] = 0
    model[1].weight.data[:, :8] *= 100
    assert in_float(QuantizeConfig("int8").quantize_model(model)) == []


def test_shells_take_a_state_dict_with_such_a_layer():
    config, x = QuantizeConfig("int8"), torch.randn(4, 256)
    model = config.quantize_model(joining([40, 1]))
    with torch.device("meta"):
        loaded = config.prepare_for_prequantized_load(joining([1, 1]), torch.float32)
    loaded.load_state_dict(config.unflatten_state_dict(*config.flatten_state_dict(model.state_dict())), assign=True)
    assert in_float(loaded) == [0] and torch.equal(loaded(x), model(x))


def test_from_pretrained_protects_it_as_it_reads_and_its_folder_opens_again(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    from quant_core.integrations.transformers import QuantCoreConfig

    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    source, tokens = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes)), torch.arange(8)[None]
    source.model.layers[0].mlp.down_proj.weight.data[:, :128] /= 40
    source.save_pretrained(tmp_path / "float")
    model = LlamaForCausalLM.from_pretrained(tmp_path / "float", quantization_config=QuantCoreConfig("int8"))
    model.save_pretrained(tmp_path / "int8")
    again = LlamaForCausalLM.from_pretrained(tmp_path / "int8")
    for mlp in (each.model.layers[0].mlp for each in (model, again)):
        assert torch.equal(mlp.down_proj.weight, source.model.layers[0].mlp.down_proj.weight)
        assert isinstance(mlp.up_proj, QuantLinear)
    assert torch.equal(again(tokens).logits, model(tokens).logits)
