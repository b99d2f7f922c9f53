"""The 3 to 6 bit methods in a real ComfyUI."""

import comfy.quant_ops
import host
import loras
import pytest
import torch
from toy import RUNGS, error

from quant_core.kernels import choice

MARKERS = {3: "w3a8_int8", 4: "asym_w4a8_int8", 5: "w5a8_int8", 6: "w6a8_int8"}
each_width = pytest.mark.parametrize("bits", RUNGS, ids=lambda bits: f"w{bits}a8")


@each_width
def test_a_calibrated_model_is_closer_and_opens_where_the_report_says(flux, bits):
    calibration, expected = host.calibrate(flux, latent=(4, 16, 16, 16)), host.sample(flux)
    model, report = host.quantize_with_report(flux, RUNGS[bits], calibration=calibration)
    got = host.sample(model)
    assert error(got, expected) < error(host.sample(host.quantize(flux, RUNGS[bits])), expected)
    assert "not calibrated" not in report and not choice.SET_ASIDE
    assert {4: "ComfyUI 0.31", 6: "ComfyUI 0.38"}.get(bits, f"W{bits}A8") in report
    name = host.save(model)
    assert torch.equal(host.sample(host.load_prequantized(name)), got)
    if MARKERS[bits] in comfy.quant_ops.QUANT_ALGOS:
        assert "without this pack" in report and error(host.sample(host.load_stock(name)), got) < 1e-6
    else:
        assert "only with" in report
        with pytest.raises(Exception, match="Load Prequantized"):
            host.load_stock(name)


@each_width
def test_a_lora_is_exact_also_when_offloaded(flux, bits):
    model, lora = host.quantize(flux, RUNGS[bits], options={"float_activations": True}), loras.make(flux)
    expected, patched = host.sample(loras.apply(host.dequantize(model), lora)), loras.apply(model, lora)
    assert error(host.sample(model), expected) > 1e-3
    for share in (1, 0.3, 0):
        with host.resident(share):
            assert error(host.sample(patched), expected) < 2e-4


def test_fit_offers_the_ladder_only_where_the_host_opens_it(flux):
    calibration, size = host.calibrate(flux, latent=(4, 16, 16, 16)), host.quantize(flux, RUNGS[5]).model_size()
    errors = {}
    for stock_only in (True, False):
        inputs = {"calibration": calibration, "size_gb": size / 2**30, "stock_formats_only": stock_only}
        rules = host.run("FitToMemory", **inputs)[0]
        model, report = host.quantize_with_report(flux, rules=rules, calibration=calibration)
        assert model.model_size() <= size
        rungs = {bits for bits, name in RUNGS.items() if any(rule.method == name for rule in rules)}
        if stock_only:
            assert all(MARKERS[bits] in comfy.quant_ops.QUANT_ALGOS for bits in rungs) and "without this pack" in report
        else:
            assert len(rungs) > 1
        errors[stock_only] = error(host.sample(model), host.sample(flux))
    assert errors[False] < errors[True]


def test_no_newer_comfyui_is_suggested_where_it_would_not_help(flux):
    report = host.quantize_with_report(flux, RUNGS[4], rules=host.rules(("qkv", "bitsandbytes_nf4")))[1]
    assert "only with" in report and "update" not in report.lower() and "ComfyUI 0.31" not in report
