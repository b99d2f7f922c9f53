"""What the library and the command released keeps working. Never change the files in `data/release_0_1`."""

import copy
import importlib
import json
import operator

import pins
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from toy import DATA, error

import quant_core
from quant_core.calibration.file import write_calibration
from quant_core.cli.arguments import parser

RELEASED = DATA / "release_0_1"
INTERFACE = json.loads((RELEASED / "interface.json").read_text())
EXPECTED = load_file(RELEASED / "expected.safetensors")
SAVED = [name for name in EXPECTED if name in INTERFACE["methods"]]
IN_THE_MANUAL = {
    "quant_core.backends.base": "QuantBackend",
    "quant_core.calibration.record": "summarize",
    "quant_core.comparison": "Comparison.sheet Run",
    "quant_core.planning": "Rule",
}


def test_methods_keep_their_order_and_options_are_only_ever_appended():
    methods = pins.methods()
    assert [name for name in methods if name in INTERFACE["methods"]] == list(INTERFACE["methods"])
    for name, released in INTERFACE["methods"].items():
        assert methods[name][: len(released)] == released


def test_arguments_are_only_ever_appended_and_optional():
    signatures = pins.signatures()
    for name, released in INTERFACE["signatures"].items():
        assert signatures[name][: len(released)] == released, name
        assert not any(required for _, required in signatures[name][len(released) :]), name


def test_the_command_keeps_its_arguments_and_flags():
    commands = pins.commands(parser())
    for name, (positional, flags) in INTERFACE["commands"].items():
        assert commands[name][0] == positional and {flag: commands[name][1][flag] for flag in flags} == flags


@pytest.mark.parametrize("module", IN_THE_MANUAL)
def test_what_the_manual_names_is_where_it_says(module):
    for name in IN_THE_MANUAL[module].split():
        assert operator.attrgetter(name)(importlib.import_module(module))


@pytest.mark.parametrize("method", SAVED)
def test_a_saved_file_opens_both_ways_and_saves_the_same_tensors(method):
    path, config = RELEASED / f"{method}.safetensors", quant_core.QuantizeConfig(method, target_modules=["0"])
    shell = config.prepare_for_prequantized_load(pins.small_model(), torch.float32)
    with safe_open(path, "pt") as file:
        shell.load_state_dict(config.unflatten_state_dict(load_file(path), file.metadata()), assign=True)
    for model in (shell, quant_core.load_prequantized(pins.small_model(), path)):
        assert error(EXPECTED["input"] @ model[0].weight.dequantize().t(), EXPECTED[method]) < 1e-6
    again, stored = config.flatten_state_dict(shell.state_dict())[0], load_file(path)
    assert again.keys() == stored.keys()
    assert all(torch.equal(*(t[key].flatten().view(torch.uint8) for t in (again, stored))) for key in stored)


def test_every_released_backend_has_a_saved_file():
    saved, released = (
        {quant_core.QUANT_METHODS[name].backend for name in names} for names in (SAVED, INTERFACE["methods"])
    )
    assert saved == released


def test_a_pickled_model():
    model = torch.load(RELEASED / "pickled.pt", weights_only=False)
    assert isinstance(model[0], quant_core.QuantLinear)
    assert error(model(EXPECTED["input"]), EXPECTED["pickled"]) < 2e-3


def test_a_calibration_rounds_plans_and_is_written_with_the_same_fields(tmp_path):
    calibration, model = quant_core.load_calibration(RELEASED / "calibration.safetensors"), pins.small_model()
    model.load_state_dict(load_file(RELEASED / "float.safetensors"))
    record = calibration.match({"0": model[0].weight})["0"]
    assert error(record.inputs.covariance[0].diagonal(), EXPECTED["calibration_inputs_power"]) < 1e-5
    backend = quant_core.QuantizeConfig("fouroversix_nvfp4").backend
    note = backend.config.pack_calibrated(model[0].weight, torch.float32, record.inputs)[1]
    assert note == str(note) == "calibrated"
    assert quant_core.calibration.record.summarize([note, "calibrated"]) == "Calibration: 2 calibrated"
    fit = quant_core.fit_to_memory(calibration, 4500, formats=quant_core.LADDER)
    packed = fit.config().quantize_model(copy.deepcopy(model), calibration=calibration)
    assert sum(tensor.nbytes for tensor in packed.state_dict().values()) == fit.size <= 4500

    headers = []
    for path in (RELEASED / "calibration.safetensors", write_calibration(calibration, tmp_path / "again")):
        with safe_open(path, "pt") as file:
            headers.append(json.loads(file.metadata()["quant_core_calibration"]))
    for old, new in zip(*(header.pop("layers") for header in headers), strict=True):
        assert {field: new[field] for field in old} == old
    assert all(headers[1][name] == value for name, value in headers[0].items() if name != "format_version")
