"""Layer names as people type them, and patterns that would never end."""

import json

import pytest
import torch
from safetensors.torch import save_file

from quant_core import QuantError
from quant_core.cli import main
from quant_core.dialects.compressed_config import Schemes
from quant_core.errors import LONGEST_MESSAGE
from quant_core.planning import Layer, Names, Rule, make_plan
from quant_core.planning.rules_file import read_rules

KINDS = ("img_attn.qkv", "img_mlp.0", "img_mlp.2", "txt_mlp.0")
LAYERS = [f"double_blocks.{block}.{kind}" for block in range(19) for kind in KINDS] + ["img_in", "txt_in"]
INT8 = "comfy_kitchen_int8_w8a8"


def blocks(*numbers, kinds=KINDS):
    return [f"double_blocks.{block}.{kind}" for block in numbers for kind in kinds]


@pytest.mark.parametrize(
    ("typed", "wanted"),
    [
        *((f"double_blocks{tail}", blocks(0, 1, 2)) for tail in (".0,1,2", ".0, 1, 2", ".0 1 2", ".0\n1\n2", ".0,1-2")),
        *((f"double_blocks{tail}", blocks(0, 1, 2)) for tail in (".0-2", ".0 - 2", ".[0-2]", ".{0..2}", ".(0|1|2)")),
        *((f"double_blocks{tail}", blocks(12)) for tail in ("[12]", ".12", ". 12", " .12", ".{12}", ".1[2]")),
        ("double_blocks.[1, 12].img_mlp", blocks(1, 12, kinds=KINDS[1:3])),
        ("double_blocks.1[0-1]", blocks(10, 11)),
        ("double_blocks[3].img_mlp[0]", blocks(3, kinds=KINDS[1:2])),
        ("double_blocks.4.{img,txt}_mlp.0", blocks(4, kinds=KINDS[1::2])),
        ("double_blocks.4.img_mlp.0, 2", blocks(4, kinds=KINDS[1:3])),
        *((f"img_in{between}txt_in", LAYERS[-2:]) for between in (" ", "\t", ";", " ; ", "\uff1b", ",", "|", "\xa0")),
        *((typed, LAYERS[-2:]) for typed in ('["img_in", "txt_in"]', "[\n 'img_in',\n 'txt_in'\n]", "(img|txt)_in")),
        ('["img_in", "double_blocks.[1,2]"]', [*blocks(1, 2), "img_in"]),
        *((f"double_blocks{tail}", blocks(0, 1, 2)) for tail in (".0 to 2", ".0, 1 and 2", ".0 -2", ".0\u20142")),
        *((typed, LAYERS[-2:]) for typed in ("* img_in\n* txt_in", "- img_in # 1 of 2\n- txt_in", ".img_in .txt_in")),
        *((typed, LAYERS[-2:]) for typed in ('"re:..._in",', "RE:..._in")),
        *((typed, blocks(3)) for typed in ("double_blocks.3 .*", "double_blocks[3], 3")),
    ],
)
def test_names_select_what_people_mean(typed, wanted):
    names = Names.parse(typed)
    assert list(filter(names.matches, LAYERS)) == wanted and not names.unmatched(LAYERS)


def test_a_number_in_brackets_is_an_index_or_ends_a_name():
    layers = ["single.0.linear1", "single.0.linear2", "input_blocks.1.1.proj", "input_blocks.11.proj"]
    assert list(filter(Names.parse("linear{1,2}").matches, layers)) == layers[:2]
    assert list(filter(Names.parse("input_blocks[1][1]").matches, layers)) == layers[2:3]


@pytest.mark.parametrize(
    "typed",
    [
        *("double_blocks.[12]", "double_blocks 3", "double_blocks.0,1.img_mlp", "double_blocks.0.img_attn, 1"),
        *("double_blocks * img_mlp", "0,1,2", "re:img_in\n2"),
    ],
)
@pytest.mark.parametrize("field", ["targets", "excludes"])
def test_what_is_ambiguous_is_refused(typed, field):
    with pytest.raises(QuantError, match="two ways"):
        make_plan(
            [Layer(name, (256, 256)) for name in LAYERS], Rule(INT8, **{field: Names.parse(typed)}), (), None, None
        )


def test_a_mistyped_name_gives_its_rule_and_the_block():
    rules = [Rule("keep", targets=Names.parse(text)) for text in ("img_in", "double_block.0")]
    with pytest.raises(QuantError, match=r"rule 2 .*nearest.* double_blocks\.0,"):
        make_plan([Layer(name, (256, 256)) for name in LAYERS], Rule(INT8), rules, None, None)


@pytest.mark.parametrize("typed", [r"re:(\w+\.?)+attn", r"re:(.|.|\w)*x", "*_*" * 30 + "x", r"re:(\w*)*\1\1x"])
def test_no_pattern_hangs(typed):
    names = [f"{'a_' * 40}.{name}" for name in LAYERS]
    config = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"a": 1}, "targets": [typed]}}}
    for search in (Names.parse(typed).matches, Schemes(config).of):
        try:
            list(map(search, names))
        except QuantError as refusal:
            assert "seconds" in str(refusal)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        *((f"re:{text}", "valid") for text in ("a{99999999999999999999}", "(" * 3000 + ")" * 3000, "(?L)a")),
        ("re:((a{999}){999}){999}", "limit"),
        ("a.0-9999.0-9999", "limit"),
        ("a," * 600_000, "limit"),
        ("x" * 50_000, "characters"),
        ("a.[]", "nothing between"),
        ("{.,.,.,.,.,.,.,.,.,.,.,.}" * 8, "no name"),
        ("a.3-1", "lower"),
        ("a" + ".{b,c}" * 20, "brackets"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_past_a_limit_gets_a_short_message(typed, message):
    with pytest.raises(QuantError, match=message) as refusal:
        Names.parse(typed)
    assert len(str(refusal.value)) < 400


def test_messages_and_rules_files_are_bounded(tmp_path):
    names = Names.parse(", ".join(f"name{index}" for index in range(5000)))
    with pytest.raises(QuantError, match="4996") as refusal:
        make_plan([Layer("img_in", (256, 256))], Rule(INT8, targets=names), (), None, None)
    assert len(str(refusal.value)) <= LONGEST_MESSAGE >= len(str(QuantError("a" * 9999)))
    (tmp_path / "rules.txt").write_text("keep: a\n" * 200_000)
    with pytest.raises(QuantError, match="1 MiB"):
        read_rules(tmp_path / "rules.txt")


def test_an_empty_rules_file_is_the_first_line(tmp_path, capsys):
    save_file({"blocks.0.a.weight": torch.randn(256, 256)}, tmp_path / "in.safetensors")
    (tmp_path / "rules.txt").write_text("# nothing yet\n")
    command = ["quantize", str(tmp_path / "in.safetensors"), str(tmp_path / "out.safetensors"), "--dry-run"]
    assert main([*command, "--rules", str(tmp_path / "rules.txt")]) == 0
    assert "rules.txt" in capsys.readouterr().out.splitlines()[0]
    assert main([*command, "--json"]) == 0 and not json.loads(capsys.readouterr().out)["headlines"]
