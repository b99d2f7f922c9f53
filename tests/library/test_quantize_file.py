import re
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from toy import DATA, LOW_RANK, quantized_layer

from quant_core import (
    QUANT_METHODS,
    QuantError,
    QuantizeConfig,
    calibrate,
    iter_dequantized,
    load_calibration,
    save_calibration,
)
from quant_core.cli import main
from quant_core.planning.rules_file import parse_rules, read_rules

RULES = """# Für später
keep: blocks.0.a

fouroversix_nvfp4 scale_rule=mae: re:blocks\\.\\d\\.(?:b|c) except blocks.0  # the rest
comfy_kitchen_int8_w8a8 convrot=false convrot_groupsize=64: head
"""


@pytest.fixture
def source(tmp_path):
    names = [f"blocks.{block}.{layer}" for block in (0, 1) for layer in "ab"] + ["head", "blocks.0.pos_embedding"]
    tensors = {f"{name}.weight": torch.randn(256, 256).bfloat16() for name in names} | {"head.bias": torch.randn(256)}
    save_file(tensors, tmp_path / "in.safetensors", {"by": "me"})
    return tmp_path / "in.safetensors"


def quantize(source, *arguments):
    return main(["quantize", str(source), str(source.with_name("out.safetensors")), *map(str, arguments)])


@pytest.mark.parametrize("method", [name for name in QUANT_METHODS if name != LOW_RANK])
def test_every_method_gives_the_librarys_weights(source, method, capsys):
    layer, original = torch.nn.Linear(256, 256, dtype=torch.bfloat16), load_file(source)
    layer.weight.data = original["blocks.1.b.weight"]
    try:
        expected = quantized_layer(method, layer).float().weight.dequantize()
    except QuantError:
        assert quantize(source, "--method", method) == 1 and "cannot run" in capsys.readouterr().err
        return
    assert quantize(source, "--method", method) == 0
    written = dict(iter_dequantized(source.with_name("out.safetensors")))
    assert written.keys() == original.keys() and torch.equal(written["blocks.1.b.weight"], expected)
    assert all(torch.equal(written[key], original[key]) for key in original if "head" in key or "pos_" in key)
    output = capsys.readouterr()
    assert f"4 {method}, 2 in float" in output.out and "100%" in output.err
    with safe_open(source.with_name("out.safetensors"), "pt") as file:
        assert file.metadata()["by"] == "me"


def test_rules_and_selection(source, capsys):
    source.with_name("rules").write_text(RULES, encoding="utf-8")
    flags = ["--method", "Bitsandbytes-NF4", "--option", "blocksize=128", "--exclude-modules", "0.b", "--layers"]
    assert quantize(source, "--rules", source.with_name("rules"), *flags) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.partition("\n\n")[2].splitlines())
    assert re.match("float.*rule 1", rows["blocks.0.a"]) and "excluded" in rows["blocks.0.b"]
    assert [rows[name].partition(",")[0] for name in ("blocks.1.a", "blocks.1.b", "head")] == [
        "bitsandbytes_nf4",
        "fouroversix_nvfp4",
        "comfy_kitchen_int8_w8a8",
    ]
    assert load_file(source.with_name("out.safetensors"))["blocks.1.a.weight.absmax"].numel() == 256 * 256 // 128


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " \t\n\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "cp1252"])
def test_a_rules_file_as_people_save_it(tmp_path, encoding, ending):
    (tmp_path / "rules").write_bytes(RULES.replace("\n", ending).encode(encoding))
    rules = read_rules(tmp_path / "rules")
    assert rules == parse_rules(RULES)
    assert [rule.options for rule in rules] == [{}, {"scale_rule": "mae"}, {"convrot": False, "convrot_groupsize": 64}]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("blocks.0 = keep", "colon"),
        ("nf4: a", "Did you mean"),
        ("bitsandbytes_nf4 size=3: a", "blocksize"),
        ("bitsandbytes_nf4 blocksize=big: a", "64"),
        ("bitsandbytes_nf4 blocksize=3: a", "64"),
        ("keep: re:(", "regular expression"),
    ],
)
def test_a_bad_rule_is_named_by_its_line(source, line, cause, capsys):
    source.with_name("rules").write_text(f"\nkeep: head\n{line}")
    assert quantize(source, "--rules", source.with_name("rules")) == 1
    message = capsys.readouterr().err
    assert "rules, line 3: " in message and cause in message


def test_a_failure_leaves_only_the_source(source, capsys, monkeypatch):
    before = source.read_bytes()
    assert main(["quantize", str(source), str(source), "--force"]) == 1 and "the input" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
        assert quantize(source) == 1 and "disk space" in capsys.readouterr().err
    assert source.read_bytes() == before
    save_file(
        {k: v.clone() for k, v in load_file(source).items()} | {"blocks.2.a.weight": torch.full((256, 256), torch.nan)},
        source,
    )
    assert quantize(source) == 1 and re.search("blocks.2.a .*NaN", capsys.readouterr().err)
    assert list(source.parent.iterdir()) == [source]


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_killed_job_leaves_no_file_that_looks_complete(source):
    before = source.read_bytes()
    script = "import os, sys, quant_core.cli as c; os.fsync = lambda f: os.kill(os.getpid(), 9); c.main(sys.argv[1:])"
    command = [sys.executable, "-c", script, "quantize", source, source.with_name("out.safetensors")]
    assert subprocess.run(command, cwd=DATA.parent.parent, capture_output=True).returncode == -9
    assert source.read_bytes() == before and [path.suffix for path in source.parent.iterdir() if path != source] == [
        ".part"
    ]


def test_what_is_not_a_float_model_is_refused(tmp_path, capsys):
    save_file({"blocks.0.a.lora_up.weight": torch.ones(256, 256)}, tmp_path / "lora.safetensors")
    assert quantize(tmp_path / "lora.safetensors") == 1 and "a LoRA" in capsys.readouterr().err
    shutil.copytree(DATA / "formats" / "bnb_nf4", tmp_path / "nf4")
    assert quantize(tmp_path / "nf4") == 1 and "already quantized" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["fouroversix_nvfp4", "bitsandbytes_nf4", "torchao_int4_w4a16"])
def test_a_saved_calibration_gives_the_librarys_weights(tmp_path, method, capsys):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.Linear(256, 256))

    model, source, saved = build(), tmp_path / "in.safetensors", tmp_path / "calibration.safetensors"
    calibration = calibrate(model, [torch.randn(300, 256) for _ in range(2)])
    save_calibration(calibration, saved)
    save_file(build().state_dict(), source)
    options = ("--calibration", saved, "--method", method, "--no-protect-sensitive")
    assert quantize(source, *options) == 1 and "another model" in capsys.readouterr().err
    save_file(model.state_dict(), source)
    assert quantize(source, *options) == 0
    assert " 2 calibrated" in capsys.readouterr().out
    QuantizeConfig(method).quantize_model(model, calibration=load_calibration(saved))
    written = dict(iter_dequantized(source.with_name("out.safetensors")))
    assert torch.equal(written["2.weight"], model[2].weight.dequantize())


@pytest.mark.parametrize(
    ("line", "cause"),
    [("keep: blocks.7", "no layer"), ("keep: head", "overlap"), ("keep: a except a", "No layer")],
)
def test_a_rule_that_does_not_suit_the_model_is_named_by_its_line(source, line, cause, capsys):
    source.with_name("rules").write_text(f"# Mine\n\nkeep: head\n{line}")
    assert quantize(source, "--rules", source.with_name("rules")) == 1
    message = capsys.readouterr().err
    assert "line 4" in message and cause in message


def test_a_rules_file_that_powershell_appended_to(tmp_path):
    (tmp_path / "rules").write_bytes(b"keep: a\r\n" + "keep: b\r\n".encode("utf-16-le"))
    assert read_rules(tmp_path / "rules") == parse_rules("keep: a\nkeep: b")


def test_a_matrix_of_whole_numbers_is_copied(source):
    indices = torch.randint(1 << 40, (256, 256))
    save_file(load_file(source) | {"blocks.0.route.weight": indices}, source.with_name("more.safetensors"))
    assert quantize(source.with_name("more.safetensors")) == 0
    assert torch.equal(load_file(source.with_name("out.safetensors"))["blocks.0.route.weight"], indices)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
def test_a_rules_file_with_a_word_processors_quotes(tmp_path, encoding):
    (tmp_path / "rules").write_bytes("keep:\u00a0\u201cgr\u00f6\u00dfe.0\u201d, \u2018b\u2019".encode(encoding))
    assert read_rules(tmp_path / "rules") == parse_rules("keep: gr\u00f6\u00dfe.0, b")


def test_a_model_of_no_known_family_gets_no_promise(source, capsys):
    assert quantize(source) == 0
    summary = capsys.readouterr().out
    assert "not known" in summary and "without this pack" not in summary
