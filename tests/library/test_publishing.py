"""The command line as someone who publishes files uses it."""

import errno
import hashlib
import json
import math
import os
import re
import subprocess
import sys

import producers
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from toy import DATA, FORMATS, RUNGS, error

from quant_core import QuantError, QuantizeConfig, calibrate, iter_dequantized, save_calibration
from quant_core.checkpoints.convert import TARGETS
from quant_core.checkpoints.opening import open_checkpoint
from quant_core.cli import main
from quant_core.cli.arguments import DIALECTS
from quant_core.sources.safetensors import read_only
from quant_core.tensor import is_packed, unwrap

ROOT = DATA.parent.parent


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        assert main(line.split()) == status, capsys.readouterr().err
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out) if "--json" in line else output.out

    return run


def flux_like(width=256, blocks=3):
    """The keys by which the family is known, and a layer that its preset protects."""
    names = [f"double_blocks.{block}.img_attn.{name}" for block in range(blocks) for name in ("qkv", "proj")]
    return {f"{name}.weight": torch.randn(256, width).div(16).bfloat16() for name in (*names, "final_layer.linear")}


class Chain(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self._modules.update(producers.module_of({key: value.float() for key, value in weights.items()})._modules)

    def forward(self, x):
        for index, layer in enumerate(module for module in self.modules() if isinstance(module, nn.Linear)):
            x = x + layer(x).tanh() / 3**index
        return x


def write_calibrated(weights):
    """It is recorded in float32, as ComfyUI does on a CPU, while the file has bfloat16."""
    save_file(weights, "in.safetensors")
    save_calibration(calibrate(Chain(weights), [torch.randn(300, 256) for _ in range(2)]), "cal.safetensors")


def size_of(name):
    return os.stat(name).st_size  # noqa: PTH116


def test_help_and_version_do_not_import_torch():
    version = re.search(r'^version = "(.+)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    for arguments, words in ((["--version"], f"quant-core {version}"), (["quantize", "--help"], "--size-gb")):
        command = [sys.executable, "-X", "importtime", "-m", "quant_core", *arguments]
        done = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True)
        assert words in done.stdout and "quant_core.cli" in done.stderr and "torch" not in done.stderr
    assert set(DIALECTS) == set(TARGETS)


@pytest.mark.parametrize(
    ("short", "full", "oldest"),
    [("int8", "comfy_kitchen_int8_w8a8", "0.30"), ("NVFP4", "fouroversix_nvfp4", "0.30")]
    + [(f"w{bits}a8", RUNGS[bits], oldest) for bits, oldest in ((6, "0.38"), (5, None), (4, "0.31"), (3, None))],
)
def test_the_set_by_short_names_with_its_origin_and_a_true_dry_run(short, full, oldest, run, tmp_path):
    save_file(flux_like(), "in.safetensors", {"prompt": "a secret fox", "workflow": "{}", "license": "mine"})
    planned = run(f"quantize in.safetensors --method {short} --dry-run --json")
    assert [path.name for path in tmp_path.iterdir()] == ["in.safetensors"]
    done = run(f"quantize {tmp_path / 'in.safetensors'} --method {short} out.safetensors --json")
    assert planned["file_size"] == done["file_size"] == size_of("out.safetensors")
    assert planned["methods"] == done["methods"] == {full: 6, "float": 1} and 0 < done["worst_error"] < 0.2
    source = {
        "name": "in.safetensors",
        "sha256": hashlib.sha256((tmp_path / "in.safetensors").read_bytes()).hexdigest(),
    }
    seen = run("inspect out.safetensors --json")
    assert (seen["source"], seen["calibrated"], seen["oldest_comfyui"]) == (source, False, oldest)
    assert all(text in run("inspect out.safetensors") for text in (source["sha256"], seen["version"], oldest or "none"))
    with safe_open("out.safetensors", "pt") as file:
        metadata = json.dumps(file.metadata())
    assert "mine" in metadata and "secret" not in metadata and tmp_path.name not in metadata
    assert QuantizeConfig(short.lower()).method == full


def test_a_misspelt_name_leads_to_a_method_that_runs_everywhere():
    with pytest.raises(QuantError, match="mean comfy_kitchen_int4_w4a8"):
        QuantizeConfig("w4a")


def test_an_exclusion_wins_over_a_rule_in_a_file_of_a_given_size(run, tmp_path):
    write_calibrated(flux_like())
    (tmp_path / "rules.txt").write_text("w4a8: double_blocks.2")
    size, name = 0.7 * size_of("in.safetensors") / 2**30, "double_blocks.2.img_attn.proj"
    line = (
        f"quantize in.safetensors --calibration cal.safetensors --size-gb {size:.9f} --rules rules.txt --formats int8"
    )
    layers = run(f"{line} --exclude-modules {name} --dry-run --json")["layers"]
    assert ["--exclude-modules" in layer["note"] for layer in layers if layer["name"] == name] == [True]


def test_files_of_given_sizes(run):
    weights, x = flux_like(), torch.randn(64, 256)
    write_calibrated(weights)
    errors = []
    for share in (0.38, 0.52):
        budget = int(share * size_of("in.safetensors"))
        line = f"quantize in.safetensors out.safetensors --calibration cal.safetensors --size-gb {budget / 2**30:.12f}"
        done = run(f"{line} --force --json")
        assert 0.95 * budget < size_of("out.safetensors") == done["file_size"] <= budget
        assert done["calibrated"] and len(done["methods"]) > 2
        assert re.search("sensitive.*Flux.1", done["layers"][-1]["note"])
        errors.append(
            error(
                Chain(dict(iter_dequantized("out.safetensors")))(x), Chain({k: weights[k] for k in sorted(weights)})(x)
            )
        )
    assert errors == sorted(errors, reverse=True)
    kept = run(f"{line} --dry-run --json --formats w3a8,w6a8 --exclude-modules double_blocks.2.img_attn.proj")
    assert kept["methods"].keys() == {RUNGS[3], RUNGS[6], "float"}
    assert kept["methods"]["float"] == 2 and kept["file_size"] <= budget


def test_the_smallest_size_that_is_suggested_works(run):
    write_calibrated(flux_like(blocks=8))
    line = "quantize in.safetensors out.safetensors --calibration cal.safetensors --formats int8,nvfp4 --size-gb"
    smallest = re.search(r"--size-gb of (\S+)", run(f"{line} 0.00001 --force", 1))[1]
    assert run(f"{line} {smallest} --dry-run --json")["file_size"] <= float(smallest) * 2**30
    assert "as it is" in run(f"{line} 1 --force", 1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("out.safetensors --size-gb 4", "needs a --calibration"),
        ("out.safetensors --size-gb 4 --calibration c --method int8", "--formats"),
        ("out.safetensors --size-gb nan", "above 0"),
        ("out.safetensors --formats int8", "--size-gb"),
        ("", "--dry-run"),
    ],
)
def test_flags_that_do_not_go_together(flags, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["quantize", "in.safetensors", *flags.split()])
    assert cause in capsys.readouterr().err


def test_a_gguf_goes_straight_to_a_file_that_comfyui_opens(run):
    weights = flux_like()
    write_calibrated(weights)
    decoded = producers.write_gguf("q8.gguf", weights, dict.fromkeys(weights, "Q8_0"))
    save_file(decoded, "float.safetensors")
    assert "--requantize" in run("quantize q8.gguf out.safetensors", 1)
    report = run("quantize q8.gguf out.safetensors --requantize --method w4a8 --json")
    run("quantize float.safetensors twin.safetensors --method w4a8")
    got, twin = load_file("out.safetensors"), load_file("twin.safetensors")
    assert got.keys() == twin.keys() and all(torch.equal(got[key].bfloat16(), twin[key].bfloat16()) for key in got)
    assert report["oldest_comfyui"] == "0.31" and "6 from GGUF Q8_0" in report["warnings"][0]
    assert "in that way" in run("quantize out.safetensors again.safetensors --requantize --method w4a8", 1)
    line = "quantize q8.gguf small.safetensors --requantize --calibration cal.safetensors --size-gb 0.0004 --json"
    assert run(line)["calibrated"] and 0.95 < size_of("small.safetensors") / (0.0004 * 2**30) <= 1


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_every_format_is_requantized_while_no_copy_of_it_is_held(folder, run):
    opened = open_checkpoint(folder, fast=True, reader=read_only, between=lambda: None)
    held = [unwrap(weight).codes for weight in opened.tensors.values() if is_packed(weight)]
    assert all(codes.is_meta or not codes.untyped_storage().resizable() for codes in held)
    run(f"quantize {folder} out.safetensors --requantize --no-protect-sensitive --target-modules qkv")
    written = dict(iter_dequantized("out.safetensors"))
    assert all(error(written[key], value) < 0.012 for key, value in load_file(folder / "expected.safetensors").items())


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3vl"])
def test_an_encoder_that_lacks_its_part_for_pictures_gets_a_warning(architecture, run):
    weights = {"blk.0.attn_q.weight": torch.randn(256, 256), "token_embd.weight": torch.randn(64, 256)}
    producers.write_gguf("m.gguf", weights, {}, architecture)
    assert ("mmproj" in run("quantize m.gguf --dry-run")) == (architecture == "qwen3vl")


def test_what_a_gguf_has_in_another_order_or_shape_is_not_held_either(run):
    weights = {f"blk.0.attn_{name}.weight": torch.randn(256, 256) for name in "qkv"}
    weights |= {"token_embd.weight": torch.randn(64, 256), "conv.weight": torch.randn(64, 64, 4, 4)}
    kinds = dict.fromkeys(weights, "Q8_0") | {"blk.0.attn_k.weight": "F16"}
    producers.write_gguf("m.gguf", weights, kinds, "llama", lambda writer: writer.add_head_count(4))
    assert len(open_checkpoint("m.gguf", reader=read_only, between=lambda: None).deferred) == 3
    run("quantize m.gguf int8.safetensors --requantize")
    run("dequantize m.gguf float.safetensors")
    run("convert m.gguf ct.safetensors --dialect compressed-tensors")
    for name, limit in (("int8", 0.012), ("float", 1e-7), ("ct", 1e-7)):
        written = dict(iter_dequantized(f"{name}.safetensors"))
        assert all(error(written[key], value) < limit for key, value in iter_dequantized("m.gguf"))


@pytest.mark.parametrize(
    ("flags", "width", "hint"),
    [
        ("--method compressed_tensors_int4", 576, "--option group_size=64"),
        ("--method torchao_8da4w", 96, "--option group_size=32"),
        ("--method w4a8", 144, "--method fouroversix_nvfp4"),
        ("--method int8", 200, "--option convrot=False"),
    ],
)
def test_the_summary_opens_with_what_stayed_in_float_and_its_hint_works(flags, width, hint, run):
    save_file(flux_like(width) | {"double_blocks.0.img_mlp.0.weight": torch.randn(128, 256)}, "in.safetensors")
    line = f"quantize in.safetensors --dry-run --no-protect-sensitive {flags}"
    first, second = run(f"{line} --json")["headlines"]
    assert first.startswith(f"{7 * width / (7 * width + 128):.0%}") and second.startswith("7 of 8")
    assert f"not {width}" in second and f"{hint.split()[1]} would" in second
    assert not run(f"{line} {hint} --json")["headlines"]


def test_the_summary_counts_convolutions_and_experts(run):
    others = {"a.conv.weight": torch.ones(64, 64, 3, 3), "a.experts.weight": torch.ones(8, 256, 256)}
    save_file(flux_like() | others | {"pos_embed": torch.ones(1, 64, 64)}, "in.safetensors")
    report = run("quantize in.safetensors --dry-run --json")
    assert re.search("51%.*2.00 MiB.*experts", report["headlines"][1])
    assert re.search(r"\b4%.*144.0 KiB.*convolutions", report["facts"][-1])


def test_values_that_float16_cannot_hold(run, tmp_path):
    config = QuantizeConfig("int8")
    model = config.quantize_model(producers.module_of({"a.weight": torch.randn(16, 16) * 1e5}))
    save_file(
        *(lambda tensors, metadata: (tensors, "in.safetensors", metadata))(
            *config.flatten_state_dict(model.state_dict())
        )
    )
    assert "--dtype bfloat16" in run("dequantize in.safetensors out.safetensors --dtype float16", 1)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("failing", [0, 1])
def test_a_full_disk_leaves_neither_file_of_a_converted_folder(failing, run, tmp_path, monkeypatch):
    calls, fsync = [], os.fsync

    def full(file):
        calls.append(file)
        if len(calls) > failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(file)

    monkeypatch.setattr(os, "fsync", full)
    assert "Free some" in run(f"convert {DATA / 'formats' / 'gguf_q8_0'} out --dialect compressed-tensors", 1)
    assert not list(tmp_path.iterdir())


def test_a_quantized_source_is_fitted_to_a_size_and_its_own_error_is_counted(run):
    weights = flux_like()
    write_calibrated(weights)
    x = torch.randn(300, 256)
    for method, flags in (("int8", ""), ("w3a8", "--formats w4a8,int8")):
        run(f"quantize in.safetensors {method}.safetensors --method {method}")
        line = f"{method}.safetensors out.safetensors --requantize --calibration cal.safetensors --size-gb 0.00045"
        report = run(f"quantize {line} {flags} --json --force")
        predicted = float(re.search(r"([\d.]+) dB", " ".join(report["facts"]))[1])
        measured = -20 * math.log10(error(Chain(dict(sorted_like(weights, "out.safetensors")))(x), Chain(weights)(x)))
        assert report["file_size"] <= 0.00045 * 2**30 and predicted == pytest.approx(measured, abs=3)


def sorted_like(weights, path):
    decoded = dict(iter_dequantized(path))
    return [(key, decoded[key]) for key in weights]


@pytest.mark.parametrize(
    ("rest", "method"),
    [
        ("out.safetensors --method Q4_K_M", "w4a8"),
        ("out.safetensors --method iq3-xxs", "w3a8"),
        ("out.safetensors --method Q2_K", "w3a8"),
        ("model-Q8_0.gguf", "int8"),
        ("out.GGUF", "w6a8"),
    ],
)
def test_asking_for_gguf_leads_to_a_method_of_that_size(run, rest, method):
    save_file(flux_like(), "in.safetensors")
    message = run(f"quantize in.safetensors {rest}", 1)
    assert "GGUF" in message and method in message and "nvfp4" not in message


def test_the_commands_messages_name_its_flags_and_no_input_of_a_node(run, tmp_path):
    weights = flux_like()
    write_calibrated(weights)
    (tmp_path / "rules.txt").write_text("int8: qkv\nw4a8: img_attn except absent")
    weights["double_blocks.0.img_attn.qkv.weight"][0, 0] = weights["final_layer.linear.weight"][0, 0] = torch.nan
    save_file(weights, "nan.safetensors")
    messages = [
        run("quantize in.safetensors --dry-run --calibration cal.safetensors --size-gb 0.00001", 1),
        run("quantize in.safetensors --dry-run --target-modules final_layer", 1),
        run("quantize in.safetensors --dry-run --target-modules absent", 1),
        run("quantize nan.safetensors out.safetensors", 1),
        run("quantize in.safetensors --dry-run --rules rules.txt", 1),
        run("quantize in.safetensors --dry-run --no-protect-sensitive --target-modules qkv --exclude-modules absent"),
        run("quantize nan.safetensors out.safetensors --exclude-modules qkv"),
    ]
    assert all("--" in message for message in messages[:4]) and "NaN" in messages[-1]
    assert not re.search(r"size_gb|\w+_modules|protect_sensitive", " ".join(messages))
