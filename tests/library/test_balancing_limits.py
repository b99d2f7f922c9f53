"""Balanced columns in float16, in Auto Quantize's choice at the size of int8, and in a folder of transformers."""

import copy
from dataclasses import replace

import pretrained
import pytest
import torch
import transformers
from torch import nn
from toy import RUNGS, error

from quant_core import QuantizeConfig
from quant_core.integrations.transformers import QuantCoreConfig
from quant_core.planning import Layer, Rule, automatic, formats
from quant_core.planning.allocation import Choice
from quant_core.planning.model import Model
from quant_core.planning.speed import AvailableMemory, StepTimeModel

INT8, BALANCED = formats.INT8.method, {"balance_columns": True}


@pytest.mark.parametrize("method", [INT8, RUNGS[4]])
def test_a_large_float16_input_does_not_overflow_in_a_column_that_is_scaled_up(method):
    model, x = nn.Sequential(nn.Linear(256, 64)).half(), torch.randn(8, 256).half()
    model[0].weight.data[:, 0] *= 8
    x[0, 0] = 20_000
    config = QuantizeConfig(method, target_modules=["0"], backend_config_kwargs=BALANCED)
    got, wanted = config.quantize_model(copy.deepcopy(model))(x).float(), model(x).float()
    assert error(got[0], wanted[0]) < 0.1 and error(got[1:], wanted[1:]) < 0.1


@pytest.mark.parametrize(("harm", "is_balanced"), [(10, False), (100, True)])
def test_where_int8_fits_balanced_columns_must_halve_the_noise(harm, is_balanced):
    layers = [Layer(f"blocks.{index}.linear", (1024, 1024)) for index in range(16)]
    layers[0] = replace(layers[0], shape=(2048, 1024))  # It is too large to stay in float.
    sizes = {layer.name: 2 * layer.shape[0] * layer.shape[1] for layer in layers}
    model = Model(layers, sizes, sum(sizes.values()), None)
    menu = automatic.auto_menu(model, (), formats.OfferedFormats((formats.INT8,), (), ()), (), True, False)
    budget = int(menu.size_of(automatic.all_int8(menu)) * automatic.ABOVE_INT8)

    def weigh(layer, choices):
        float_choice, int8 = choices
        if layer != layers[0]:
            return [float_choice, replace(int8, effect=1)]
        return [float_choice, replace(int8, effect=2 * harm), Choice(Rule(INT8, BALANCED), int8.size + 2048, 4)]

    timing = StepTimeModel(model, AvailableMemory(True, 1 << 34, 1 << 33, 1 << 36), 1024, [INT8])
    assert automatic.choose(menu.weighed(weigh), budget, timing)[layers[0].name].rule.is_balanced == is_balanced


def test_a_balanced_model_of_transformers_is_saved_and_reopened(tmp_path):
    source, load = pretrained.llama(layers=1), transformers.AutoModelForCausalLM.from_pretrained
    config = QuantCoreConfig(QuantizeConfig(INT8, backend_config_kwargs=BALANCED))
    model = load(pretrained.saved(source, tmp_path / "float"), quantization_config=config)
    assert all("pre_scale" in weight.parts for weight in pretrained.packed(model).values())
    assert error(pretrained.output(model), pretrained.output(source)) < 0.03
    assert pretrained.same_bytes(load(pretrained.saved(model, tmp_path / "balanced")), model)
