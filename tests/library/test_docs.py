"""The manual's examples run, and its links, paths and version match the repository."""

import json
import re

import pretrained
import producers
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file
from toy import DATA

from quant_core import QUANT_METHODS, QuantizeConfig, calibrate, save_calibration, save_quantized
from quant_core.cli import main

ROOT = DATA.parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS.rglob("*.md")]
LIBRARY_EXAMPLES = re.findall(r"```python\n(.*?)```", (DOCS / "library.md").read_text("utf-8"), re.DOTALL)


def test_the_librarys_examples_run(tmp_path, monkeypatch, registry):
    monkeypatch.chdir(tmp_path)
    examples, scope = LIBRARY_EXAMPLES[2:], {}
    assert examples
    for example in examples:
        exec(example, scope)


def test_the_diffusers_example_runs_on_a_small_flux(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pretrained.flux_pipeline().save_pretrained("black-forest-labs/FLUX.1-schnell")
    exec(LIBRARY_EXAMPLES[0], scope := {})
    assert pretrained.packed(scope["pipeline"].transformer) and pretrained.packed(scope["pipeline"].text_encoder_2)
    assert pretrained.picture(scope["pipeline"]).isfinite().all()


def test_the_transformers_example_runs_on_a_small_llama(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in (pretrained.llama(layers=1), transformers.T5Tokenizer()):
        part.save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    exec(LIBRARY_EXAMPLES[1], scope := {})
    assert len(pretrained.packed(scope["model"])) == 7 and scope["tokens"].shape[1] > 5


@pytest.mark.slow
def test_the_transformers_example_writes_text(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(LIBRARY_EXAMPLES[1], scope := {})
    assert len(pretrained.packed(scope["model"])) == 210 and "Paris" in capsys.readouterr().out


def test_the_command_lines_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = dict(re.findall(r"```(sh|text)\n(.*?)```", (DOCS / "command-line.md").read_text("utf-8"), re.DOTALL))
    (tmp_path / "rules.txt").write_text(blocks["text"])
    names = [f"blocks.{block}.{layer}.weight" for block in range(2) for layer in ("attn.qkv", "mlp")]
    save_file({name: torch.randn(256, 256) for name in names}, "model.safetensors")
    for line in blocks["sh"].splitlines():
        assert main(line.split()[1:]) == 0, line
    listed = re.findall(r"^(blocks\S+) +256 x 256 +comfyui: (\w+)", capsys.readouterr().out, re.MULTILINE)
    assert dict(listed) == {"blocks.1.attn.qkv": "comfy_kitchen_int8_w8a8", "blocks.1.mlp": "fouroversix_nvfp4"}
    assert (tmp_path / "converted" / "config.json").is_file()


def test_the_publishers_commands_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(256, 256, bias=False)) for _ in range(2)))
    save_calibration(calibrate(model, [torch.randn(300, 256)]), "calibration.safetensors")
    save_file(model.state_dict(), "model.safetensors")
    producers.write_gguf("model-Q8_0.gguf", model.state_dict(), dict.fromkeys(model.state_dict(), "Q8_0"))
    for line in re.findall(r"^quant-core (.*)", (DOCS / "guides/publish-files.md").read_text("utf-8"), re.MULTILINE):
        capsys.readouterr()
        assert main(line.replace("--size-gb 7", "--size-gb 0.00011").split()) == 0, line
    assert json.loads(capsys.readouterr().out)["calibrated"]
    sizes = [
        (tmp_path / f"model-{name}.safetensors").stat().st_size for name in ("w3a8", "w4a8", "w5a8", "w6a8", "int8")
    ]
    assert sizes == sorted(set(sizes))


def test_links_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path.replace("%20", " ") if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], page.name


def test_every_method_is_in_the_manual():
    text = (DOCS / "methods.md").read_text("utf-8")
    assert [name for name in QUANT_METHODS if f"`{name}`" not in text] == []


def test_the_source_files_that_the_manual_names_exist():
    pattern = r"`((?:quant_core|nodes|tests|web|scripts|benchmarks)/[\w./-]*)`"
    named = {path for page in PAGES for path in re.findall(pattern, page.read_text("utf-8"))}
    assert named and [path for path in sorted(named) if not (ROOT / path).exists()] == []


def test_the_architectures_examples_are_copies_of_real_code():
    page = (DOCS / "maintainers" / "architecture.md").read_text("utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for example, path in zip(examples, ["tests/support/toy_layout.py", "quant_core/families.py"], strict=True):
        source = (ROOT / path).read_text("utf-8")
        lines = [line.partition("  #")[0].strip() for line in example.splitlines()]
        assert [line for line in lines if line not in source] == [], path


def test_a_saved_file_names_the_changelogs_newest_version(tmp_path):
    newest = re.search(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)[1]
    model = QuantizeConfig("int8").quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 64)))
    with safe_open(save_quantized(model, tmp_path / "model.safetensors"), "pt") as file:
        assert json.loads(file.metadata()["quant_core"])["version"] == newest
