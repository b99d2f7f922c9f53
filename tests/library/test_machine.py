"""The machine check, the switch for the plain path, and lack of memory."""

import dataclasses
import re

import pytest
import torch
from torch import nn
from toy import error, quantized_layer

from quant_core import QuantError, machine
from quant_core.cli import main
from quant_core.kernels import choice, describe_kernel, measurements
from quant_core.planning.formats import offer
from quant_core.planning.guidance import guidance, remember_speed
from quant_core.tensor import unwrap

CPU, INT8, W6A8 = torch.device("cpu"), "comfy_kitchen_int8_w8a8", "comfy_kitchen_int6_w6a8"


@pytest.fixture
def small(monkeypatch, tmp_path):
    monkeypatch.setitem(machine.SIZES, "cpu", (256, 40))
    measurements.keep_in(tmp_path / "kept" / "measurements.json")
    yield
    measurements.keep_in(None)


def changed_kernels(monkeypatch, layout, change):
    kernels = [
        dataclasses.replace(k, run=lambda x, *rest, k=k: change(x, k.run(x, *rest))) for k in choice.KERNELS[layout]
    ]
    monkeypatch.setitem(choice.KERNELS, layout, kernels)


def test_the_command(small, capsys):
    assert main(["check", "--device", "cpu"]) == 0
    report = capsys.readouterr().out
    assert re.findall(r"(?m)^(\w+): [\d.]+ x float, .*correct$", report) == list(machine.METHODS)
    assert f"torch {torch.__version__.partition('+')[0]}" in report and report.count("```") == 2
    assert "half the size" in report


def test_a_wrong_kernel_is_named(small, monkeypatch, tmp_path):
    changed_kernels(monkeypatch, "int8", lambda x, output: output * 0.8)
    report = machine.check_machine(CPU, torch.float32, "none", tmp_path)
    assert re.search(rf"{INT8}: .*\n +decode, then multiply .*disagreed", report)


def test_the_timing_of_a_fallback_is_not_taken_for_the_kernels(small, monkeypatch, tmp_path):
    changed_kernels(monkeypatch, "int8", lambda x, output: output * 0.8)
    monkeypatch.setattr(measurements, "seconds", lambda *arguments, **options: [3.0, 1.0])
    report = machine.check_machine(CPU, torch.float32, "none", tmp_path)
    assert [guidance(method, CPU).state for method in (INT8, machine.FP8, machine.NVFP4)] == ["emulated"] * 3
    assert re.search(f"use {INT8}.* not time", report)


def test_the_advice_follows_the_speeds():
    def advice(**speeds):
        return " ".join(
            machine.advice([machine.MethodCheck(name, speed=speeds.get(name, 2.0)) for name in machine.METHODS])
        )

    assert f"use {INT8}, 2.0 times" in advice() and "slower" not in advice()
    assert f"use {machine.NVFP4}" in advice(**{machine.W4A8: 0.9}) and f"here: {W6A8}." in advice(**{W6A8: 0.66})


def test_guidance_goes_by_what_was_measured_also_after_a_restart_and_plans_do_not(small, tmp_path):
    before = offer(CPU)
    for method, speed in ((INT8, 2.4), (W6A8, 0.8)):
        remember_speed(method, CPU, speed)
    measurements.keep_in(tmp_path / "kept" / "measurements.json")
    assert [guidance(method, CPU).state for method in (INT8, W6A8)] == ["fast", "emulated"]
    assert "0.8 times" in guidance(W6A8, CPU).advice and offer(CPU) == before


@pytest.mark.parametrize("tokens", [1, 700])
def test_a_kernel_that_is_wrong_only_at_some_counts_of_tokens_is_caught(tokens, monkeypatch):
    changed_kernels(monkeypatch, "int8", lambda x, output: output * (0.5 if len(x) == tokens else 1))
    layer, x = quantized_layer(INT8, nn.Linear(256, 300, bias=False)), torch.randn(tokens, 256)
    layer(torch.randn(32, 256))
    assert not choice.SET_ASIDE
    assert error(layer(x), x @ layer.weight.dequantize().t()) < 1e-5 and choice.SET_ASIDE


def test_the_switch_forces_the_plain_path(monkeypatch, caplog):
    layer, x = quantized_layer(INT8, nn.Linear(256, 96, bias=False)), torch.randn(20, 256)
    plain = x @ layer.weight.dequantize().t()
    assert error(layer(x), plain) > 1e-3
    monkeypatch.setenv("QUANT_CORE_PLAIN", "1 ")  # As `set QUANT_CORE_PLAIN=1 && ...` leaves it on Windows.
    assert error(layer(x), plain) < 1e-6 and not caplog.text and guidance(INT8, CPU).state == "emulated"
    assert re.match("decode, .*QUANT_CORE_PLAIN", describe_kernel(unwrap(layer.weight), CPU, x.dtype))


@pytest.mark.parametrize(
    ("failure", "raised", "remedy"),
    [
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"),
            torch.OutOfMemoryError,
            "vram",
        ),
        (
            RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes."),
            QuantError,
            "page file",
        ),
        (
            RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes."),
            QuantError,
            "swap",
        ),
        (MemoryError(), QuantError, "RAM"),
    ],
)
def test_lack_of_memory_says_what_to_do_and_demotes_nothing(failure, raised, remedy, monkeypatch):
    def fail(x, output):
        raise failure

    layer, x = quantized_layer(INT8, nn.Linear(256, 96)), torch.randn(20, 256)
    with monkeypatch.context() as patch, pytest.raises(raised, match=remedy):
        changed_kernels(patch, "int8", fail)
        layer(x)
    assert (
        not choice.SET_ASIDE and "decode" not in describe_kernel(unwrap(layer.weight), CPU, x.dtype).partition("(")[0]
    )
