import contextlib
import importlib.metadata
import json
import os
import re
from pathlib import Path
from unittest import mock

import auto
import comfy.clip_model
import comfy.memory_management
import comfy.sd
import comfy_kitchen as ck
import families
import host
import loras
import pytest
import torch
from packaging.version import Version
from safetensors.torch import save_file
from toy import DATA, ONE_OF_EACH, RUNGS, bits_of, error

from quant_core import QUANT_METHODS, machine
from quant_core.checkpoints.opening import open_checkpoint
from quant_core.kernels import choice, describe_kernel, integer_on_gpu, measurements, multiply
from quant_core.planning.formats import offer
from quant_core.planning.guidance import guidance
from quant_core.registry import build_backend
from quant_core.tensor import is_packed, unwrap

INT8, NVFP4, FP8 = "comfy_kitchen_int8_w8a8", "fouroversix_nvfp4", "comfy_kitchen_fp8_w8a8"
W4A4 = "comfy_kitchen_int4_w4a4"
DEVICE, CAPABILITY = torch.device("cuda", 0), torch.cuda.get_device_capability()
IS_REAL = os.environ["QUANT_CORE_CARD"].startswith("real")
IS_DYNAMIC, IS_COMPILED = comfy.memory_management.aimdo_enabled, ck.registry.is_available("cuda")
only_pretended = pytest.mark.skipif(IS_REAL, reason="reads the pretend card's counters")


def resident(share):
    if not IS_DYNAMIC:
        return host.resident(share)
    host.management.unload_all_models()
    return contextlib.nullcontext() if IS_REAL else mock.patch("pretend_card.Residency.share", share)


def packed(method, rows=256, columns=512):
    weight = torch.randn(rows, columns) / 20
    return QUANT_METHODS[method].config_factory({}).pack(weight, torch.float32).to(DEVICE)


@pytest.mark.parametrize("method", [INT8, RUNGS[4], NVFP4, FP8, *ONE_OF_EACH[2:]])
def test_quantize_offload_lora_save_and_load(flux, method, caplog):
    assert flux.is_dynamic() == IS_DYNAMIC
    assert flux.model.get_dtype_inference() == (torch.bfloat16 if CAPABILITY >= (8, 0) else torch.float16)
    expected, lora = host.sample(flux), loras.make(flux, size=0.3)
    model, report = host.quantize_with_report(flux, method)
    assert "on cuda:0" in report and "on the CPU" not in report and model.is_dynamic() == IS_DYNAMIC
    got = host.sample(model)
    assert 0 < error(got, expected) < (0.15 if bits_of(method) == 4 else 0.05)
    for share in (0.5, 0):
        with resident(share):
            assert torch.equal(host.sample(model), got)
    with resident(0.5):
        effect = host.sample(loras.apply(flux, lora)) - expected
        assert error(host.sample(loras.apply(model, lora)) - got, effect) < 0.5
        assert torch.equal(host.sample(host.load_prequantized(host.save(model))), got)
    assert torch.equal(host.sample(flux), expected) and "Quant Core:" not in caplog.text


def test_results_are_mapped_found_again_and_release_their_source(flux):
    for quantize in (
        lambda: host.quantize_with_report(host.load_stock("flux.safetensors")),
        lambda: host.run("LoadAndQuantize", model_name="flux.safetensors", method={"method": INT8}).result,
    ):
        (model, first), (again, second) = quantize(), quantize()
        assert "written" in first and "reused" in second
        assert torch.equal(host.sample(again), host.sample(model))
        codes = unwrap(model.model.diffusion_model.single_blocks[0].linear1.weight).codes
        assert hasattr(codes.untyped_storage(), "_comfy_tensor_file_slice") == IS_DYNAMIC
    if IS_DYNAMIC and not IS_REAL:
        host.quantize(flux, NVFP4)
        source = flux.model.diffusion_model.single_blocks[0].linear1.weight
        mapping = source.untyped_storage()._comfy_tensor_mmap_refs[0]
        # Each of the 13 layers is read and released for the result's key, and then again to be quantized.
        assert mapping.bounces == 2 * 13
        host.quantize(flux, "comfy_kitchen_nvfp4")  # The digests are known by now.
        assert mapping.bounces == 3 * 13


def test_lora_pairs_are_counted_and_released(flux):
    model = host.quantize(flux)
    patched = loras.apply(model, loras.make(flux, rank=8))
    pairs = sum(2 * 8 * sum(weight.shape) for weight in loras.block_weights(flux).values())
    assert patched.model_size() == model.model_size() + pairs
    host.sample(patched)
    adapters = [layer for layer in patched.model.modules() if getattr(layer, "adapter", None)]
    assert all(layer.adapter.up.is_cuda for layer in adapters) and patched.loaded_size() > pairs
    before = patched.loaded_size()
    freed = patched.partially_unload(patched.offload_device, 1 << 40)
    assert not any(layer.adapter.up.is_cuda for layer in adapters)
    assert before - patched.loaded_size() >= pairs and freed >= pairs


def test_calibrate_fit_and_compare(flux):
    with resident(0.5):
        calibration = host.calibrate(flux, latent=(2, 16, 16, 16))
    assert not calibration.warnings and host.calibrate(flux, latent=(2, 16, 16, 16)).digest() == calibration.digest()
    # One layer is left free, since each column of a trial is many calls for the pretend card.
    given = host.rules((r"re:(?!.*img_attn\.proj).*", "keep"))
    size = host.quantize(flux, RUNGS[5], rules=given).model_size()
    rules = host.run(
        "FitToMemory", calibration=calibration, size_gb=size / 2**30, rules=given, stock_formats_only=False
    )[0]
    model = host.quantize(flux, rules=rules, calibration=calibration)
    assert model.model_size() <= size
    report = host.run("CompareModels", reference=flux, model=model, **host.sampler_inputs())[0]
    assert float(re.search(r"PSNR: ([\d.]+) dB", report)[1]) > 25


def test_a_text_encoder(folder, with_weights):
    settings = json.loads((Path(comfy.sd.__file__).parent / "sd1_clip_config.json").read_text())
    with with_weights:
        encoder = comfy.clip_model.CLIPTextModel(settings, torch.float16, "meta", comfy.ops.manual_cast)
        save_file(families.random_weights(encoder, torch.float16), folder / "clip" / "l.safetensors")

    def encode(clip):
        return host.stock.CLIPTextEncode().encode(clip, "A fox in the snow")[0][0][0]

    with torch.inference_mode():
        source = host.stock.CLIPLoader().load_clip("l.safetensors")[0]
        calibration = host.run("CalibrateTextEncoder", clip=source, prompts="A boat on a lake")[0]
        inputs = {"target_modules": "layers.0.self_attn.q_proj, token_embedding", "calibration": calibration}
        clip = host.run("QuantizeTextEncoder", clip=source, method={"method": RUNGS[4]}, **inputs)[0]
        name = host.run("SaveQuantizedTextEncoder", clip=clip).ui["files"][0]["filename"]
        loaded = host.run("LoadPrequantizedTextEncoder", clip_name=name, type="stable_diffusion")[0]
        assert 0 < error(encode(clip), encode(source)) < 0.15 and torch.equal(encode(loaded), encode(clip))


def compiled_rungs():
    """By the releases of comfy-kitchen that these tests are run with. None has a kernel for an RTX 20."""
    release = Version(importlib.metadata.version("comfy-kitchen"))
    widths = (3, 4, 5, 6) if release >= Version("0.2.44") else (4, 6) if release >= Version("0.2.41") else ()
    return [RUNGS[bits] for bits in widths if IS_COMPILED and CAPABILITY >= (8, 0)]


def test_what_is_called_fast_is_what_runs():
    native = {INT8: IS_COMPILED, W4A4: IS_COMPILED, FP8: CAPABILITY >= (8, 9)}
    native |= dict.fromkeys((NVFP4, "comfy_kitchen_mxfp8"), IS_COMPILED and CAPABILITY >= (10, 0))
    native |= {method: method in compiled_rungs() for method in RUNGS.values()}
    for method, is_fast in native.items():
        kernel = describe_kernel(packed(method), DEVICE, torch.float16)
        assert (guidance(method, DEVICE).state == "fast") == is_fast == ("fallback" not in kernel), kernel
    kernel, advice = describe_kernel(packed(INT8), DEVICE, torch.float16), guidance(INT8, DEVICE).advice
    assert "cuda backend" in kernel if IS_COMPILED else "CUDA backend" in kernel and "CUDA backend" in advice
    assert (RUNGS[4] in guidance(NVFP4, DEVICE).advice) == (native[RUNGS[4]] and not native[NVFP4])
    if IS_COMPILED:
        assert {rule.method for rule in offer(DEVICE).formats} - {NVFP4} == {INT8, *compiled_rungs()}


@only_pretended
def test_a_product_copies_nothing_from_the_cpu():
    from pretend_card import LEDGER

    methods = [
        name for name in QUANT_METHODS if name.startswith(("comfy", "four", "compressed")) or name.endswith("8da4w")
    ]
    weights = {name: packed(name) for name in methods}
    for folder in (DATA / "formats").glob("gguf_*"):
        weights[folder.name] = next(unwrap(t) for t in open_checkpoint(folder).tensors.values() if is_packed(t)).to(
            DEVICE
        )
    for name, weight in weights.items():
        x = torch.randn(40, weight.shape[1]).to(DEVICE, torch.float16)
        for weight_only in (False, True):
            multiply(x, weight, None, weight_only)
            before = LEDGER.uploads
            multiply(x, weight, None, weight_only)
            assert LEDGER.uploads == before, name


@pytest.mark.skipif(not IS_COMPILED, reason="only one kernel applies")
def test_the_faster_kernel_is_chosen_once_and_for_good(folder, monkeypatch):
    weight, x = packed(INT8), torch.randn(40, 512).to(DEVICE, torch.float16)
    first, plain = multiply(x, weight, None), multiply(x, weight, None, weight_only=True)
    for name, times, expected in (("a", [2, 1], plain), ("a", [1, 2], plain), ("b", [1.1, 1], first)):
        measurements.keep_in(folder / f"{name}.json")  # As at a start.
        monkeypatch.setattr(measurements, "seconds", mock.Mock(return_value=list(times)))
        assert torch.equal(multiply(x, weight, None), expected) and torch.equal(multiply(x, weight, None), expected)
        assert measurements.seconds.call_count == (times[0] > times[1])
        assert ("slower" in describe_kernel(weight, DEVICE, x.dtype, tokens=40)) == (expected is plain)
    assert not torch.equal(first, plain)


@pytest.mark.skipif(IS_COMPILED, reason="comfy-kitchen's kernel runs")
@pytest.mark.parametrize("method", [INT8, RUNGS[3], RUNGS[6], W4A4])
@pytest.mark.parametrize("tokens", [1, 150])
def test_torchs_integer_product_runs_where_it_wins_a_timing(method, tokens, folder, monkeypatch):
    weight, x, bias = packed(method), torch.randn(tokens, 512).half(), torch.randn(256).half()
    on_the_cpu = multiply(x.float(), weight.to(torch.device("cpu")), bias.float())
    x, bias = x.to(DEVICE), bias.to(DEVICE)
    assert describe_kernel(weight, DEVICE, x.dtype, tokens=tokens).startswith("decode")
    for file, times, wins in ((None, [2, 1], True), (folder / "a.json", [2, 1], True), (None, [1.1, 1], False)):
        measurements.keep_in(file)
        monkeypatch.setattr(measurements, "seconds", mock.Mock(return_value=times))
        for _ in range(2):
            assert (error(multiply(x, weight, bias).float().cpu(), on_the_cpu) < 2e-3) == wins
        kernel = describe_kernel(weight, DEVICE, x.dtype, tokens=tokens).partition("(")[0]
        assert ("integer product" in kernel) == wins and measurements.seconds.call_count == 1


@pytest.mark.skipif(IS_COMPILED, reason="comfy-kitchen's kernel runs")
@pytest.mark.parametrize("fault", ["wrong", "missing"])
def test_a_card_on_which_torchs_integer_product_is_of_no_use_decodes(fault, monkeypatch, caplog):
    def product(x, codes):
        if fault == "missing":
            raise NotImplementedError("aten::_int_mm is not implemented for this device")
        return (x.float() @ codes.float() * 1.02).int()

    weight, x = packed(INT8), torch.randn(40, 512).to(DEVICE, torch.float16)
    monkeypatch.setattr(torch, "_int_mm", product)
    monkeypatch.setattr(measurements, "seconds", mock.Mock(return_value=[2, 1]))
    integer_on_gpu._missing_product.cache_clear()
    assert torch.equal(multiply(x, weight, None), multiply(x, weight, None, weight_only=True))
    assert ("disagreed" in caplog.text) == bool(choice.SET_ASIDE) == (fault == "wrong")
    assert ("disagreed" if fault == "wrong" else "not implemented") in describe_kernel(weight, DEVICE, x.dtype)
    integer_on_gpu._missing_product.cache_clear()
    choice.SET_ASIDE.clear()


def test_check_this_machine(folder, monkeypatch):
    if not IS_REAL:
        monkeypatch.setitem(machine.SIZES, "other", (256, 40))
    measurements.keep_in(folder / "measurements.json")

    def seconds(jobs, device, rounds=3):
        """The first kernel wins its timing, and whatever then runs seems three times as fast as float."""
        return [3.0, 1.0] if jobs[0].func is torch.nn.functional.linear else [1.0] * len(jobs)

    monkeypatch.setattr(measurements, "seconds", seconds)
    report = host.run("CheckMachine")[0]
    assert report.count("correct") == 7 and torch.cuda.get_device_name() in report
    for method in RUNGS.values():
        said = guidance(method, DEVICE)
        assert (said.state == "fast") == ("Measured" in said.advice) == (method in compiled_rungs())


def test_a_timing_that_finds_no_memory_is_not_tried_at_every_step(folder, monkeypatch):
    def no_memory(*arguments):
        attempts.append(1)
        raise torch.OutOfMemoryError("CUDA out of memory")

    attempts, x = [], torch.randn(64, 256).to(DEVICE, torch.float16)
    measurements.keep_in(folder / "measurements.json")
    weight = build_backend("comfy_kitchen_int8_w8a8", {}).config.pack(torch.randn(256, 256), x.dtype).to(DEVICE)
    monkeypatch.setitem(choice.KERNELS, weight.layout, [choice.Kernel("another", choice.DECODE.run)])
    monkeypatch.setattr(measurements, "seconds", no_memory)
    assert torch.equal(*(choice.multiply(x, weight, None) for _ in range(2))) and len(attempts) == 1


@pytest.mark.parametrize("loader", ["stock", "ours"])
def test_auto_quantize_fits_the_card_or_says_what_will_stream(loader, folder, with_weights, monkeypatch):
    with with_weights:
        name = families.write(auto.family(), folder / "diffusion_models" / "small.safetensors")
        encoder = auto.write_clip(folder)
    source, clip = (host.load_stock if loader == "stock" else host.load_prequantized)(name), auto.load_clip(encoder)
    result = auto.run(source)
    assert (
        8 <= result.bits < 8.3 and result.on_card and result.spare > 0 and ("Fast here" in result.text) == IS_COMPILED
    )

    def with_room(size):
        kept_free = (
            host.management.minimum_inference_memory() + host.pack_module("host.jobs.auto.estimate")._DRIVER_BYTES
        )
        return mock.patch.object(host.pack_module("host.jobs.auto.estimate"), "_total", lambda _: kept_free + size)

    with with_room(1 << 20):
        result = auto.run(source)
        assert 4.5 <= result.bits < 4.7 and result.spare < 0
    if loader == "ours":
        return
    rules, positive = host.rules(("txt_attn, *_mlp, *_mod, single_blocks", "keep")), auto.encoded(clip)
    size = auto.run(source, rules=rules).size - 90_000
    with with_room(size):
        result = auto.run(source, clip=clip, rules=rules, steps=1)
    model, report = result.model, result.text
    assert size - 30_000 < model.model_size() <= size and "Warning" not in report and "on the CPU" not in report
    assert error(host.sample(model, positive=positive), host.sample(source, positive=positive)) < 0.1
    assert 0 < result.error < 0.1
    rules = host.rules(("token_embedding, layers.1, mlp, q_proj, k_proj", "keep"))
    small, report = host.run("AutoQuantizeTextEncoder", clip=clip, prompts="a boat\na fox", rules=rules).result[:2]
    assert "fits in VRAM" in report and 0 < error(auto.encoded(small)[0][0], positive[0][0]) < 0.05
