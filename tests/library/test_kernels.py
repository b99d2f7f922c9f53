import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import comfy_kitchen as ck
import pytest
import torch
from pretend_card.runtime import scaled_product
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from toy import FORMATS, error, quantized_layer

from quant_core import QUANT_METHODS, QuantError
from quant_core.checkpoints.opening import open_checkpoint
from quant_core.kernels import choice, decoded, describe_kernel, grouped_integer, integer, multiply, onednn
from quant_core.kernels import comfy_kitchen as kitchen
from quant_core.kernels.check import disagreement
from quant_core.layouts import codes, decode, rotation
from quant_core.layouts.slabs import slabs
from quant_core.layouts.stacked import stack
from quant_core.planning.guidance import guidance
from quant_core.solvers import by_slabs
from quant_core.tensor import unwrap

CPU = torch.device("cpu")


@pytest.fixture
def as_with_vnni(monkeypatch):
    """Choose the integer product whatever its speed. Without VNNI it is torch's plain loop."""
    monkeypatch.setattr(integer, "missing_vnni", lambda: None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [1, 128, 300])
@pytest.mark.parametrize("product", [integer.integer_product, integer.float_product])
def test_both_int8_products_equal_comfy_kitchens_over_several_slabs(product, tokens, dtype):
    layer, x = quantized_layer("comfy_kitchen_int8_w8a8", nn.Linear(1024, 1100)), torch.randn(tokens, 1024).to(dtype)
    weight, bias = unwrap(layer.weight), layer.bias.to(dtype)
    expected = ck.int8_linear(x, weight.codes, weight.parts["scale"], bias, dtype, convrot=True)
    got = integer._run(product, 8, x, weight, bias)
    # Many tokens are rotated in two steps, which can flip a code that lies on a tie. Rounding itself costs 0.8%.
    assert torch.equal(got, expected) if tokens <= 128 else error(got, expected) < 2e-4


@pytest.mark.parametrize("size", [0, *rotation.ROTATION_SIZES])
def test_two_steps_give_the_same_rotation(size):
    x = torch.randn(3, 8192)
    torch.testing.assert_close(rotation.rotate_in_two_steps(x, size), rotation.rotate(x, size))


def products_without_vnni():
    """For each method and count of tokens: the kernel, what guidance says, and the error from rounding the input."""
    found = {}
    for method in ("comfy_kitchen_int8_w8a8", "comfy_kitchen_int4_w4a8", "comfy_kitchen_int4_w4a4"):
        layer = quantized_layer(method, nn.Linear(1024, 1024))
        weight, x = unwrap(layer.weight), torch.randn(200, 1024)
        errors = [error(layer(some), some @ decode(weight).t() + layer.bias) for some in (x[:8], x)]
        found[method] = (describe_kernel(weight, CPU, x.dtype), str(guidance(method, CPU).state), *errors)
    highest = torch.full((40, 512), 63, dtype=torch.int8), torch.full((64, 512), 127, dtype=torch.int8)
    return found, onednn.seven_bit_product(*highest).unique().tolist(), len(choice.SET_ASIDE)


@pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="needs an x86 CPU with AVX2")
def test_a_cpu_held_to_avx2_multiplies_integers_by_onednn():
    code = "import json, test_kernels; print(json.dumps(test_kernels.products_without_vnni()))"
    folders = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    variables = os.environ | {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "PYTHONPATH": folders}
    found, sums, set_aside = json.loads(subprocess.check_output([sys.executable, "-c", code], env=variables))
    assert sums == [63 * 127 * 512] and not set_aside
    for method, (kernel, state, with_few, with_many) in found.items():
        assert kernel.startswith("oneDNN") and state == "fast"
        # The largest of 1024 normal values is about 3.45, and a step of that over the top code errs by 1/sqrt(12).
        tops = (7, 7) if method.endswith("a4") else (127, 63)
        assert [with_few, with_many] == pytest.approx([3.45 / top / 12**0.5 for top in tops], rel=0.15)


@pytest.mark.parametrize("method", ["comfy_kitchen_int8_w8a8", "comfy_kitchen_int4_w4a4"])
def test_a_failing_integer_product_is_replaced_and_reported(method, as_with_vnni, monkeypatch, caplog):
    layer, x, calls = quantized_layer(method, nn.Linear(256, 96)), torch.randn(20, 256), []
    expected = layer(x)
    assert describe_kernel(unwrap(layer.weight), CPU, x.dtype) == "integer product" and not caplog.text

    def unsupported(*args):
        calls.append(1)
        raise NotImplementedError("aten::_int_mm is not implemented for this device")

    monkeypatch.setattr(torch, "_int_mm", unsupported)
    assert torch.equal(layer(x), expected) and torch.equal(layer(x), expected)
    assert len(calls) == 1 and caplog.text.count("'float product of the codes'") == 1
    assert "NotImplementedError" in describe_kernel(unwrap(layer.weight), CPU, x.dtype)


def test_a_saturating_integer_product_is_never_chosen(monkeypatch):
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: (a.int() @ b.int()).clamp(max=32767))
    assert "VNNI" in integer.missing_vnni.__wrapped__()


class WithoutFp8(TorchDispatchMode):
    """Like Apple's GPU, which has no fp8 dtype at all."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        dtypes = [getattr(value, "dtype", value) for value in (*args, *(kwargs or {}).values())]
        if any("float8" in str(dtype) for dtype in dtypes if isinstance(dtype, torch.dtype)):
            raise TypeError("Trying to convert Float8_e4m3fn to a backend that does not support it")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "method",
    ["comfy_kitchen_fp8_w8a8", "comfy_kitchen_mxfp8", "fouroversix_nvfp4", "torchao_fp8_w8a16", "torchao_nvfp4_w4a16"],
)
def test_a_device_without_fp8_decodes_by_table(method, caplog):
    layer, x = quantized_layer(method, nn.Linear(256, 96)), torch.randn(4, 256)
    expected = layer(x)
    with WithoutFp8():
        assert error(layer(x), expected) < 1e-5
    assert "TypeError" in caplog.text and "'decode, then multiply'" in caplog.text


@pytest.mark.parametrize(
    ("kind", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2), ("e8m0", torch.float8_e8m0fnu)]
)
def test_the_fp8_tables_equal_torchs_cast(kind, dtype):
    data = torch.arange(256, dtype=torch.uint8)
    torch.testing.assert_close(codes.fp8_to_float(data, kind), data.view(dtype).float(), rtol=0, atol=0, equal_nan=True)


def test_a_wrong_input_sets_no_kernel_aside(caplog):
    layer = quantized_layer("bitsandbytes_nf4", nn.Linear(256, 96))
    caplog.clear()  # bitsandbytes may log when it is first imported.
    with pytest.raises(RuntimeError, match="100 features"):
        layer(torch.randn(2, 100))
    assert not caplog.text


@pytest.mark.parametrize(
    ("method", "product", "tolerance"),
    [
        ("comfy_kitchen_int8_w8a8", kitchen.int8_product, 0.02),
        ("comfy_kitchen_int4_w4a4", kitchen.int4_product, 0.2),
        ("comfy_kitchen_fp8_w8a8", kitchen.fp8_product, 0.05),
    ],
)
def test_the_gpu_calls_are_right_on_comfy_kitchens_reference_backend(method, product, tolerance):
    layer, x = quantized_layer(method, nn.Linear(256, 96)), torch.randn(21, 256)
    expected = nn.functional.linear(x, layer.weight.dequantize(), layer.bias)
    assert error(product(x, unwrap(layer.weight), layer.bias), expected) < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("group", "tokens"), [(32, 1), (128, 70), (256, 9)])
def test_the_grouped_integer_product_is_torchaos_8da4w(group, tokens, dtype, monkeypatch):
    from torchao.quantization.utils import per_token_dynamic_quant

    for name, value in {"_TOKENS": 32, "_ROWS": 64, "missing_vnni": lambda: None}.items():
        monkeypatch.setattr(grouped_integer, name, value)
    monkeypatch.setattr(decoded, "_SLAB_VALUES", 1)
    layer = quantized_layer("torchao_8da4w", nn.Linear(512, 150), group_size=group)
    weight, x = unwrap(layer.weight), (torch.randn(tokens, 512) * 3 + torch.randn(tokens, 1) * 9).to(dtype)
    x[1:2] = 0
    rounded = per_token_dynamic_quant(x.float(), eps=torch.finfo(torch.float32).eps)
    expected = nn.functional.linear(rounded, decode(weight), layer.bias)
    assert describe_kernel(weight, CPU, dtype) == "grouped integer product"
    assert error(multiply(x, weight, layer.bias).float(), expected) < max(1e-5, torch.finfo(dtype).eps)


def large_weight(source):
    """Several slabs, the last of them short."""
    if source in QUANT_METHODS:
        try:
            return unwrap(quantized_layer(source, nn.Linear(256, 416)).weight)
        except QuantError:
            pytest.skip("cannot run here")
    return unwrap(open_checkpoint(source).tensors["blocks.0.mlp.fc.weight"])


@pytest.mark.parametrize("source", [*QUANT_METHODS, *FORMATS], ids=lambda source: getattr(source, "name", source))
def test_slabs_decode_and_multiply_like_the_whole(source, monkeypatch):
    weight = large_weight(source)
    pieces, whole = slabs(weight, 128), decode(weight)
    assert len(pieces) == -(-len(whole) // 128)
    torch.testing.assert_close(torch.cat([decode(piece) for piece in pieces]), whole, rtol=1e-5, atol=1e-7)
    x, bias = torch.randn(5, whole.shape[1]), torch.randn(len(whole))
    small = multiply(x, weight, bias)
    assert not choice.SET_ASIDE  # No sound kernel fails its check.
    monkeypatch.setattr(decoded, "_SLAB_VALUES", 1)
    assert error(multiply(x, weight, bias, weight_only=True), x @ whole.t() + bias) < 1e-5
    assert error(multiply(x, weight, None, weight_only=True), x @ whole.t()) < 1e-5
    assert error(multiply(x, weight, bias), small) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("method", QUANT_METHODS)
def test_no_sound_kernel_fails_its_check_in_half_precision(method, dtype):
    describe_kernel(large_weight(method), CPU, dtype)
    assert not choice.SET_ASIDE


@pytest.mark.parametrize("factor", [0.9, float("nan")])
@pytest.mark.parametrize("method", ["comfy_kitchen_int8_w8a8", "comfy_kitchen_int4_w4a4"])
def test_a_kernel_that_is_silently_wrong_never_gives_a_result(method, factor, as_with_vnni, monkeypatch, caplog):
    layer, x, calls = quantized_layer(method, nn.Linear(256, 96)), torch.randn(20, 256), []
    expected = layer(x)
    choice.PASSED.clear()
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: calls.append(1) or (a.float() @ b.float()) * factor)
    described = describe_kernel(unwrap(layer.weight), CPU, x.dtype)
    assert described.startswith("float product of the codes") and "disagreed" in described
    assert torch.equal(layer(x), expected) and len(calls) == 1 and "disagreed" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("method", "rounding"),
    [("comfy_kitchen_int8_w8a8", 0.0085), ("comfy_kitchen_int6_w6a8", 0.02), ("comfy_kitchen_fp8_w8a8", 0.0265)],
)
def test_a_kernel_may_not_be_much_worse_than_its_formats_rounding(method, rounding, dtype):
    weight = large_weight(method)

    def off_by(share):
        return lambda x, weight, bias: (x.float() @ decode(weight).t() + bias).mul(1 + share).to(dtype)

    assert disagreement(off_by(0.5 * rounding), weight, CPU, dtype) is None
    assert "disagreed" in disagreement(off_by(1.5 * rounding), weight, CPU, dtype)


def test_pieces_that_round_a_rotated_input_keep_their_kernels_when_stacked():
    pieces = [
        unwrap(quantized_layer("comfy_kitchen_int8_w8a8", nn.Linear(8192, 64), convrot_groupsize=size).weight)
        for size in (64, 256)
    ]
    weight, x = stack(pieces, [(0, 128)]), torch.randn(5, 8192)
    assert torch.equal(multiply(x, weight, None), torch.cat([multiply(x, piece, None) for piece in pieces], dim=1))
    assert not choice.SET_ASIDE


def test_the_check_leaves_the_random_state_alone():
    layer, state = quantized_layer("bitsandbytes_nf4", nn.Linear(256, 96)), torch.get_rng_state()
    layer(torch.ones(2, 256))
    assert choice.PASSED and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("method", QUANT_METHODS)
def test_packing_by_slabs_gives_the_same_bytes(method, monkeypatch):
    whole = large_weight(method)
    torch.manual_seed(0)
    monkeypatch.setattr(by_slabs, "_CPU_VALUES", 4096)
    sliced = large_weight(method)
    assert (sliced.shape, sliced.settings) == (whole.shape, whole.settings)
    torch.testing.assert_close((sliced.codes, sliced.parts), (whole.codes, whole.parts), rtol=0, atol=0)


@pytest.mark.parametrize("zero_rows", [300, 128])
def test_zeros_do_not_vouch_for_a_broken_kernel(zero_rows, monkeypatch):
    sources, x = [nn.Linear(256, 300, bias=False) for _ in range(2)], torch.randn(5, 256)
    sources[0].weight.data[:zero_rows] = 0
    layers = [quantized_layer("bitsandbytes_nf4", source) for source in sources]
    [kernel] = choice.KERNELS["bitsandbytes_4bit"]
    broken = dataclasses.replace(kernel, run=lambda *arguments: kernel.run(*arguments) * 0)
    monkeypatch.setitem(choice.KERNELS, "bitsandbytes_4bit", [broken])
    for layer in layers:
        torch.testing.assert_close(layer(x), x @ layer.weight.dequantize().t())
    assert choice.SET_ASIDE and not choice.PASSED


@pytest.mark.parametrize("size", [1e-4, 100])
def test_a_small_or_large_weight_gets_its_kernel_checked_in_float16(size):
    source = nn.Linear(256, 96, dtype=torch.float16)
    source.weight.data = (torch.randn(96, 256) * size / 2).half()
    weight = unwrap(quantized_layer("torchao_int8_w8a8", source).weight)
    assert describe_kernel(weight, CPU, torch.float16) == "torchao integer product" and choice.PASSED


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("rows", "tokens"), [(96, 21), (160, 64)])
@pytest.mark.parametrize(
    ("method", "product", "tolerance"),
    [("fouroversix_nvfp4", kitchen.nvfp4_product, 0.12), ("comfy_kitchen_mxfp8", kitchen.mxfp8_product, 0.04)],
)
def test_the_microscaled_products_when_called_directly(method, product, tolerance, rows, tokens, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(nn.functional, "scaled_mm", scaled_product)
    elif torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("needs compute capability 10.0")
    layer = quantized_layer(method, nn.Linear(256, rows, device=device, dtype=torch.bfloat16))
    x = torch.randn(tokens, 256, device=device, dtype=torch.bfloat16)
    expected = nn.functional.linear(x, layer.weight.dequantize(), layer.bias)
    assert 0.005 < error(product(x, unwrap(layer.weight), layer.bias), expected) < tolerance
