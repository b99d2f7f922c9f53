"""A layout and its method from one file work everywhere, and their files are handled well where that file is absent."""

import json
import runpy
from unittest import mock

import host
import loras
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from toy import error

from quant_core import QuantError, iter_dequantized
from quant_core.cli import main
from quant_core.layouts import LAYOUTS

TOY = "toy_ternary"


@pytest.fixture
def toy_format(registry):
    with mock.patch.dict(LAYOUTS):
        runpy.run_path(host.ROOT / "tests" / "support" / "toy_layout.py")
        yield


def test_it_quantizes_calibrates_saves_and_loads(toy_format, flux, folder, capsys):
    models, expected = folder / "diffusion_models", host.sample(flux)
    plain = host.quantize(flux, TOY)
    model, report = host.quantize_with_report(flux, TOY, calibration=host.calibrate(flux, latent=(4, 16, 16, 16)))
    assert "13 calibrated" in report and "Bits per weight: 8.50" in report
    assert 0 < error(host.sample(model), expected) < error(host.sample(plain), expected) < 0.5
    name = host.save(model)
    assert torch.equal(host.sample(host.load_prequantized(name)), host.sample(model))
    with pytest.raises(KeyError, match="Load Prequantized"):
        host.load_stock(name)

    assert main(["quantize", str(models / "flux.safetensors"), str(models / "out.safetensors"), "--method", TOY]) == 0
    assert torch.equal(host.sample(host.load_prequantized("out.safetensors")), host.sample(plain))
    assert main(["inspect", str(models / name)]) == 0 and f"13 layers in quant-core: {TOY}" in capsys.readouterr().out
    del LAYOUTS["ternary"]
    with pytest.raises(QuantError, match=r"'ternary'.*another pack"):
        dict(iter_dequantized(models / name))


@pytest.mark.parametrize("change", [{"method": "from_another_pack"}, {"options": {"from_a_later_release": 1}}])
@pytest.mark.parametrize(
    ("method", "options"),
    [("comfy_kitchen_int8_w8a8", {"per_channel": False, "convrot": False}), ("bitsandbytes_nf4", {"blocksize": 128})],
)
def test_a_lora_is_saved_into_a_file_whose_method_is_unknown_here(flux, folder, method, options, change):
    path = folder / "diffusion_models" / host.save(host.quantize(flux, method, options=options))
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    header = json.loads(metadata["quant_core"])
    header["layers"] = {name: record | change for name, record in header["layers"].items()}
    save_file(load_file(path), path.with_name("other.safetensors"), metadata | {"quant_core": json.dumps(header)})
    model = host.load_prequantized("other.safetensors")
    patched = loras.apply(model, loras.make(flux, size=0.8))
    expected = host.sample(patched)
    assert error(host.sample(host.load_prequantized(host.save(patched))), expected) < 0.6 * error(
        host.sample(model), expected
    )
