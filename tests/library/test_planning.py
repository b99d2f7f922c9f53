import pytest
import torch

from quant_core import QuantError
from quant_core.families import GENERIC
from quant_core.planning import Layer, Names, Rule, make_plan

NAMES = ["img_in", "blocks.1.img_mod.1", "blocks.1.attn.qkv", "blocks.11.attn.qkv", "final_layer.linear"]
INT8, NF4 = "comfy_kitchen_int8_w8a8", "bitsandbytes_nf4"


@pytest.mark.parametrize(
    ("text", "selected"),
    [
        ("img_mod.1", [1]),
        ("mod.1, kv, img", []),
        ("blocks.1", [1, 2]),
        ("final_layer", [4]),
        ("blocks.*.qkv", [2, 3]),
        ("*_in", [0]),
        (r"re:blocks\.\d{2,3}\..*", [3]),
        ("re:qkv", []),
        ("diffusion_model.img_in.weight", [0]),
        ("model.diffusion_model.final_layer.", [4]),
        ("\ufeff \"img_in\" ,\r\n\r\n\t'final_layer',\r", [0, 4]),
        ("['img_in', \u201cfinal_layer\u201d]", [0, 4]),
        ("img_in\uff0c\u00a0final_layer\nre:.*mod.*", [0, 1, 4]),
        ("(, +, ?", []),
    ],
)
def test_names_as_people_type_them(text, selected):
    assert [index for index, name in enumerate(NAMES) if Names.parse(text).matches(name)] == selected


def methods(main, *rules):
    plan = make_plan([Layer(name, (256, 256)) for name in NAMES], main, rules, GENERIC, torch.device("cpu"))
    return [decision.method for decision in plan.decisions]


def test_only_a_rule_that_names_its_targets_overrides_protection():
    assert methods(Rule(INT8), Rule(NF4, targets=Names.parse("img_in"))) == [NF4, INT8, INT8, INT8, ""]
    assert methods(Rule(INT8), Rule(NF4, excludes=Names.parse("img_mod"))) == ["", INT8, NF4, NF4, ""]
    assert methods(Rule(INT8, targets=Names.parse("img_in, qkv"))) == ["", "", INT8, INT8, ""]


def test_the_nodes_own_targets_apply_to_what_no_rule_claims_and_its_exclusions_to_all():
    rule = Rule(NF4, targets=Names.parse("blocks.11"))
    assert methods(Rule(INT8, targets=Names.parse("img_mod")), rule) == ["", INT8, "", NF4, ""]
    assert methods(Rule(INT8, excludes=Names.parse("qkv")), rule) == ["", INT8, "", "", ""]


def test_a_rule_that_selects_nothing_is_refused():
    with pytest.raises(QuantError, match=r"No layer .*rule 1"):
        methods(Rule(INT8), Rule(NF4, targets=Names.parse("qkv"), excludes=Names.parse("attn")))
