"""Fit to Memory, on a model whose layers matter to very different degrees."""

import copy
import itertools
import random
import re

import pytest
import torch
from torch import nn
from toy import error

from quant_core import QuantError, calibrate, fit_to_memory
from quant_core.fit import exact_patterns
from quant_core.planning import Names, Rule
from quant_core.planning.allocation import Choice, allocate
from quant_core.planning.formats import NF4, STOCK_FORMATS
from quant_core.planning.rules_file import parse_rules
from quant_core.tensor import true_bytes

GAINS = (0.05, 1.0, 0.1, 0.6, 0.02)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(128, 128) for _ in GAINS)

    def forward(self, x):
        return sum(gain * block(x) for gain, block in zip(GAINS, self.blocks, strict=True))


@pytest.fixture
def case():
    model = Gated()
    return model, calibrate(model, [torch.randn(256, 128) for _ in range(4)])


def size_of(model):
    return sum(map(true_bytes, model.state_dict().values()))


def packed(model, fit, calibration):
    return fit.config().quantize_model(copy.deepcopy(model), calibration=calibration)


def test_the_bytes_go_where_the_output_needs_them_and_the_prediction_holds(case):
    model, calibration = case
    fit, x = fit_to_memory(calibration, 65_000), torch.randn(512, 128)
    assert ["int8" in choice.rule.method for choice in fit.choices.values()] == [False, True, False, True, False]
    measured = error(packed(model, fit, calibration)(x), model(x)) ** 2
    assert sum(choice.effect for choice in fit.choices.values()) == pytest.approx(measured, rel=0.35)


@pytest.mark.parametrize("budget", [48_660, 55_000, 90_000, 150_000, 330_000])
def test_the_size_is_exact_and_within_the_budget(case, budget):
    model, calibration = case
    fit = fit_to_memory(calibration, budget)
    assert size_of(packed(model, fit, calibration)) == fit.size <= budget


def test_too_small_a_budget_gets_the_smallest_size(case):
    with pytest.raises(QuantError, match=r"47\.5 KiB") as refusal:
        fit_to_memory(case[1], 48_659)
    suggested = int(re.search(r"budget of (\d+)", str(refusal.value))[1])
    assert suggested == 48_660 and fit_to_memory(case[1], 48_660).size == 48_660


def test_given_rules_stand_and_the_report_is_a_rules_file(case):
    model, calibration = case
    given = (Rule("compressed_tensors_int4", targets=Names.parse("blocks.1")), Rule("keep", targets=Names.parse("4")))
    fit = fit_to_memory(calibration, 115_000, given, (NF4, *STOCK_FORMATS))
    assert fit.rules[:2] == given and list(fit.choices) == ["blocks.0", "blocks.2", "blocks.3"]
    assert size_of(packed(model, fit, calibration)) == fit.size <= 115_000
    read = parse_rules(fit.report.partition("\n\n")[2])
    for name, choice in fit.choices.items():
        assert [(rule.method, rule.options) for rule in read if rule.selects(name)] == [
            (choice.rule.method, choice.rule.options)
        ]


def test_a_calibration_without_probes_is_refused():
    with pytest.raises(QuantError, match="effect"):
        fit_to_memory(calibrate(Gated(), [torch.randn(8, 128)], probes=0), 60_000)


def test_the_patterns_select_just_their_layers():
    wanted = ["blocks.1.mlp.0", "blocks.12.mlp.0", "blocks.1.mlp.2", "head", "7", "block1.a+b"]
    others = ["vace.blocks.1.mlp.0", "blocks.11.mlp.0", "blocks.12.mlp.2", "head.proj", "blocks.7", "block1.aab"]
    patterns = exact_patterns(wanted)
    assert patterns[0] == r"re:blocks\.(1|12)\.mlp\.0"
    assert list(filter(Names.parse("\n".join(patterns)).matches, wanted + others)) == wanted


@pytest.mark.parametrize("seed", range(5))
def test_the_allocation_is_within_one_layer_of_the_best(seed):
    draw = random.Random(seed)
    menu = {}
    for name in "abcdefgh":
        weights, effect = draw.choice([2, 4, 8]), draw.lognormvariate(0, 2)
        menu[name] = [Choice(Rule(""), weights * bits, effect * 4.0**-bits) for bits in (4, 8, 16)]
    budget = sum(choices[1].size for choices in menu.values()) * 3 // 4

    def best(size):
        plans = (plan for plan in itertools.product(*menu.values()) if sum(c.size for c in plan) <= size)
        return min(sum(choice.effect for choice in plan) for plan in plans)

    chosen = allocate(menu, budget).values()
    assert sum(choice.size for choice in chosen) <= budget
    assert best(budget) <= sum(choice.effect for choice in chosen) <= best(budget - 8 * 4)


@pytest.mark.parametrize(("spread", "expected"), [(1, [5, 5]), (4.5, [5, 5]), (16, [4, 6])])
def test_a_plan_leaves_the_uniform_rung_only_for_a_clear_gain(spread, expected):
    """With a spread of 4.5, moving a bit from one layer to the other is predicted to gain only 0.3 dB."""
    menu = {
        name: [Choice(Rule(f"w{bits}a8"), bits, effect * 4.0**-bits) for bits in (4, 5, 6)]
        for name, effect in (("a", 1), ("b", spread))
    }
    assert [choice.size for choice in allocate(menu, 10).values()] == expected


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_is_never_predicted_to_be_worse_than_the_uniform_rung_that_fits(seed):
    draw, rungs = random.Random(seed), (3, 4, 5, 6, 8)
    layers = {name: (draw.choice([1, 3, 12]), draw.lognormvariate(0, 0.7)) for name in "abcde"}
    menu = {
        name: [Choice(Rule(str(bits)), weights * bits, weights * effect * 4.0**-bits) for bits in rungs]
        for name, (weights, effect) in layers.items()
    }
    for uniform in zip(*menu.values(), strict=True):
        size = sum(choice.size for choice in uniform)
        chosen = allocate(menu, size).values()
        assert sum(choice.size for choice in chosen) <= size
        assert sum(choice.effect for choice in chosen) <= sum(choice.effect for choice in uniform)


def test_formats_may_be_short_names(case):
    _, calibration = case
    fit = fit_to_memory(calibration, 65_000, formats=["w4a8", "int8"])
    assert {choice.rule.method for choice in fit.choices.values()} == {
        "comfy_kitchen_int4_w4a8",
        "comfy_kitchen_int8_w8a8",
    }
    for wrong, cause in ((["w4a9"], "Unknown method"), ("int8", "a list"), ([], "a list")):
        with pytest.raises(QuantError, match=cause):
            fit_to_memory(calibration, 65_000, formats=wrong)


def test_a_tied_head_is_counted_once_and_stays_tied():
    model = nn.Sequential(nn.Embedding(512, 128), nn.Linear(128, 128, bias=False), nn.Linear(128, 512, bias=False))
    model[2].weight = model[0].weight
    calibration, table = calibrate(model, [torch.randint(512, (256,))]), 512 * 128 * 4
    assert calibration.size == table + 128 * 128 * 4
    fit = fit_to_memory(calibration, table + 20_000)
    fit.config().quantize_model(model)
    assert model[2].weight is model[0].weight
    assert fit.size == sum(weight.nbytes for weight in model.parameters()) == table + 128 * (128 + 4)
