"""What was released keeps working. Never change the files in `data/format_1`; a new version gets a new folder."""

import json
import shutil

import host
import pins
import pytest
import torch
from safetensors.torch import load_file
from toy import DATA, error

RELEASED = DATA / "format_1"
INTERFACE = json.loads((RELEASED / "interface.json").read_text())
NODES = json.loads((DATA / "release_0_1" / "interface.json").read_text())["nodes"]


def test_a_file_of_format_version_1(folder):
    shutil.copy(RELEASED / "model.safetensors", folder / "diffusion_models")
    model, expected = host.load_prequantized("model.safetensors"), load_file(RELEASED / "expected.safetensors")
    # Layers that round their activations magnify the last-bit differences between CPUs.
    assert error(host.sample(model, positive=host.conditioning(32)), expected.pop("sample")) < 0.02
    weights = model.model.diffusion_model.state_dict()
    for key, product in expected.items():
        assert error(weights[key].dequantize() @ torch.linspace(-1, 1, weights[key].shape[1]), product) < 1e-5


@pytest.mark.parametrize("node_id", NODES)
def test_inputs_and_outputs_are_only_ever_appended(node_id):
    node, released = host.stock.NODE_CLASS_MAPPINGS[node_id], NODES[node_id]
    now, count = pins.node(node), len(released["inputs"])
    assert now["inputs"][:count] == released["inputs"] and not any(required for *_, required in now["inputs"][count:])
    assert now["outputs"][: len(released["outputs"])] == released["outputs"]
    inputs = node.INPUT_TYPES()["required"] | node.INPUT_TYPES().get("optional", {})
    assert node.CATEGORY == "quantization" and all(spec[1].get("tooltip") for spec in inputs.values())


def test_options_are_only_ever_appended():
    node = host.stock.NODE_CLASS_MAPPINGS["QuantCoreMixedQuantRules"]
    choices = node.INPUT_TYPES()["required"]["method"][1]["options"]
    options = {choice["key"]: list(choice["inputs"].get("optional", {})) for choice in choices}
    assert choices[0]["key"] == "comfy_kitchen_int8_w8a8"
    for method, released in INTERFACE["methods"].items():
        assert options[method][: len(released)] == released
