"""What helps a newcomer: help pages, aliases, templates, the map's names for rules, and saving a lost file again."""

import json
import re
from types import SimpleNamespace

import families
import host
import pytest
import torch
from toy import NEED_A_GPU

from quant_core import QUANT_METHODS, QuantError
from quant_core.pipeline.report import Report, Row
from quant_core.planning import Names
from quant_core.planning.guidance import guidance

NODES = {name: node for name, node in host.stock.NODE_CLASS_MAPPINGS.items() if name.startswith("QuantCore")}
TEMPLATES = {path: json.loads(path.read_text("utf-8")) for path in (host.ROOT / "example_workflows").glob("*.json")}
CPU = torch.device("cpu")


@pytest.mark.parametrize("name", NODES)
def test_a_node_has_help_aliases_a_template_and_a_stored_workflow(name):
    schema = NODES[name].define_schema()
    page = (host.ROOT / "web" / "docs" / f"{name}.md").read_text("utf-8")
    assert page.startswith(f"# {schema.display_name}\n")
    assert [given.id for given in schema.inputs if f"`{given.id}`" not in page] == []
    assert schema.search_aliases and "|---" not in page  # A table does not fit the side panel.
    assert any(node["type"] == name for template in TEMPLATES.values() for node in template["nodes"])
    assert (host.ROOT / "tests" / "data" / "workflows" / f"{name}.json").exists(), "run `dev.py templates`"


def test_the_templates_rules_fit_the_model_that_they_name():
    model = families.model_on_meta(families.FAMILIES["z_image"]).diffusion_model
    names = [name for name, _ in model.named_modules()]
    rules = [node for t in TEMPLATES.values() for node in t["nodes"] if node["type"] == "QuantCoreMixedQuantRules"]
    assert rules and [Names.parse(rule["widgets_values"][0]).unmatched(names) for rule in rules] == [[]] * len(rules)


def drawn(names):
    report = Report([Row(name, (8, 8), 64) for name in names], size=64, parameters=64)
    return json.loads(host.pack_module("ui.panel").report_ui(report)["quant_core_report"][0])


def layer_names(family):
    model = families.model_on_meta(families.FAMILIES[family]).diffusion_model
    return [name for name, module in model.named_modules() if hasattr(module, "in_features")]


AWKWARD = ["blocks.0.q", "blocks.1.q", "blocks.1.k", "refiner.blocks.0.q", "out", "blocks.1.out", "a, b.0.<i>", "x y"]


@pytest.mark.parametrize("family", ["flux", "sdxl", "z_image", "wan", None])
def test_every_layer_is_on_the_map_and_what_is_copied_selects_exactly_what_is_shown(family):
    names = layer_names(family) if family else AWKWARD
    report = drawn(names)

    def selected(rule):
        return list(filter(Names.parse(rule).matches, names))

    def shown(indices):
        return [names[index] for index in sorted(index for index in indices if index is not None)]

    placed = list(report["others"])
    for grid in report["grids"]:
        for kind in grid["kinds"]:
            assert selected(kind["rule"]) == shown(kind["layers"])
            placed += kind["layers"]
        for column, block in enumerate(grid["blocks"]):
            assert selected(block["rule"]) == shown(kind["layers"][column] for kind in grid["kinds"])
    assert shown(placed) == names
    assert [selected(layer["rule"]) for layer in report["layers"]] == [[name] for name in names]
    if family == "flux":
        assert "re:" not in json.dumps(report)


@pytest.mark.parametrize("method", QUANT_METHODS)
def test_guidance_agrees_with_what_the_node_then_does(flux, method, monkeypatch):
    monkeypatch.setattr("quant_core.kernels.integer._ONEDNN_WEIGHTS", 0)  # Guidance is for layers of real size.
    said = guidance(method, CPU)
    assert (said.state == "unavailable") == (method in NEED_A_GPU) and said.state != "unknown"
    assert "fast" not in said.summary and "emulated" not in said.summary
    assert said.bits == pytest.approx(float(QUANT_METHODS[method].label.split()[0]), abs=0.05)
    if method.startswith(("comfy", "fouroversix_nvfp4")):
        report = host.quantize_with_report(flux, method, target_modules="img_attn.proj")[1]
        assert (said.state == "fast") == bool(
            re.match("Kernel for [^(]*integer product", re.search("Kernel for .*", report)[0])
        )
        assert (said.state == "fast") == ("Speed: Fast" in report)


def test_the_recommended_methods_come_first():
    options = NODES["QuantCoreQuantizeModel"].INPUT_TYPES()["required"]["method"][1]["options"]
    starred = [guidance(option["key"], CPU).is_recommended for option in options]
    assert sorted(option["key"] for option in options) == sorted(QUANT_METHODS)
    assert starred == sorted(starred, reverse=True) and sum(starred) == 3


def test_a_report_opens_with_four_lines_and_names_each_kernel_once(flux):
    rules = host.rules(("img_mlp", "comfy_kitchen_int4_w4a8"), ("txt_mlp", "comfy_kitchen_int5_w5a8"))
    lines = host.quantize_with_report(flux, rules=rules)[1].splitlines()
    assert [line.partition(":")[0] for line in lines[:5]] == ["Result", "Quality", "Speed", "File", "Details"]
    kernels = [line.partition(": ")[2] for line in lines if "Kernel" in line]
    assert kernels and len(kernels) == len(set(kernels)) < 3


def test_an_error_about_a_rule_gives_its_nodes_present_title(flux, monkeypatch):
    node = NODES["QuantCoreMixedQuantRules"]
    monkeypatch.setattr(node, "hidden", SimpleNamespace(unique_id="17", prompt={}))
    rules = host.rules(("nothing_here", "keep"))
    for meta, name in (({"title": "Mine"}, '"Mine"'), ({"title": "Renamed"}, '"Renamed"'), (None, "node 17")):
        prompt = {"17": {"class_type": "QuantCoreMixedQuantRules", "inputs": {}, "_meta": meta}}
        monkeypatch.setattr(host.pack_module("host.workflow"), "running_prompt", prompt.copy)
        with pytest.raises(QuantError, match=f"target_modules .*{name}"):
            host.quantize(flux, rules=rules)


def test_deleting_a_file_saves_that_model_again_and_no_other(flux, folder):
    node, prefix = NODES["QuantCoreSaveQuantized"], f"diffusion_models/{folder.name}"
    older, newer = host.quantize(flux), host.quantize(flux, "comfy_kitchen_fp8_w8a8")
    first, second = host.save(older, prefix), host.save(newer, prefix)

    def fingerprints():  # None is what ComfyUI gives for a prefix that comes from another node.
        return [node.fingerprint_inputs(filename_prefix=given) for given in (prefix, None, "other")]

    before = fingerprints()
    assert fingerprints() == before
    (folder / "diffusion_models" / first).unlink()
    assert [old != new for old, new in zip(before, fingerprints(), strict=True)] == [True, True, False]
    assert host.save(newer, prefix) == second
    assert (folder / "diffusion_models" / host.save(older, prefix)).exists()
    assert len(list((folder / "diffusion_models").glob(f"{folder.name}_*"))) == 2
