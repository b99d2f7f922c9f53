"""The Triton decoders: in Triton's interpreter, compiled for each architecture, and on a GPU where there is one."""

import functools
import importlib
import re
import subprocess
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import producers
import pytest
import torch
import without_gpu
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file
from toy import DATA, Reference, error

from quant_core import load_prequantized
from quant_core.dialects.gguf_blocks import from_blocks
from quant_core.kernels import choice, describe_kernel, multiply, triton_decoders
from quant_core.layouts import decode
from quant_core.layouts.gguf import TRITON_TYPES
from quant_core.packed import Packed
from quant_core.tensor import unwrap

CUDA = torch.device("cuda", 0)
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
NAME = "Triton decode, then multiply"


def gguf_blocks(kind, shape):
    generator = np.random.default_rng(torch.randint(1 << 30, ()).item())
    data, expected = producers.random_blocks(kind, (1, shape[0] * shape[1]), generator)
    return from_blocks(torch.from_numpy(data), kind, shape), expected.view(shape)


def grouped(shape, bits, block, zero=False, g_idx=False, scale=torch.bfloat16):
    """Packed by compressed-tensors, and decoded by the definition, one value at a time."""
    low, high = -(1 << bits - 1), 1 << bits - 1
    values = torch.randint(low, high, shape, dtype=torch.int8)
    row, column = (torch.arange(size) // side for size, side in zip(shape, block, strict=True))
    counts = (row[-1] + 1, column[-1] + 1)
    parts = {"scale": torch.randn(counts).to(scale)}
    if zero:
        parts["zero"] = torch.randint(low, high, counts, dtype=torch.int8)
    if g_idx:
        column = parts["g_idx"] = column[torch.randperm(shape[1])].int()
    shifted = values.float() - (parts["zero"][row][:, column] if zero else 0)
    codes = pack_to_int32(values, bits).contiguous().view(torch.uint8)
    weight = Packed("grouped_int", shape, torch.float32, codes, parts, {"bits": bits, "block": list(block)})
    return weight, shifted * parts["scale"][row][:, column].float()


def int4(shape, width):
    values, scale = torch.randint(-8, 8, shape), torch.randn(shape[0], shape[1] // width)
    codes = (values[:, 0::2] % 16 + values[:, 1::2] % 16 * 16).to(torch.uint8)
    weight = Packed("grouped_int4", shape, torch.float32, codes, {"scale": scale})
    return weight, values * scale.repeat_interleave(width, 1)


def mxfp4(shape):
    """Every scale, with those that give NaN, infinities and subnormal numbers, if there are 256 groups."""
    rows, groups = shape[0], -(-shape[1] // 32)
    codes = torch.randint(256, (rows, groups * 16), dtype=torch.uint8)
    scales = (torch.randperm(rows * groups) % 256).to(torch.uint8).view(rows, groups)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat((magnitudes, -magnitudes))[torch.stack((codes % 16, codes // 16), -1).flatten(1).long()]
    expected = values * scales.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1)
    return Packed("mxfp4", shape, torch.float32, codes, {"block_scale": scales}), expected[:, : shape[1]]


USUAL = {
    **{kind: functools.partial(gguf_blocks, kind, (5, 512)) for kind in TRITON_TYPES},
    "int4 by 128": lambda: grouped((9, 384), 4, (1, 128)),
    "int4 by 32, zero points": lambda: grouped((9, 288), 4, (1, 32), zero=True, scale=torch.float16),
    "int4, g_idx": lambda: grouped((9, 288), 4, (1, 32), zero=True, g_idx=True),
    "int8 by row": lambda: grouped((9, 272), 8, (1, 272), scale=torch.float32),
    "int8 in partial blocks": lambda: grouped((21, 272), 8, (16, 128), zero=True),
    "8da4w": lambda: int4((9, 288), 32),
    "mxfp4": lambda: mxfp4((29, 288)),
}
"""Shapes as models have them, which must compile to wide loads and stores."""
ODD = {
    "Q4_0 across rows": lambda: gguf_blocks("Q4_0", (32, 67)),
    "Q6_K, one block": lambda: gguf_blocks("Q6_K", (16, 16)),
    "int4, odd sides": lambda: grouped((11, 263), 4, (3, 7), zero=True),
    "int4, one row": lambda: grouped((1, 35), 4, (1, 32)),
    "int8 by tensor": lambda: grouped((11, 61), 8, (11, 61), zero=True),
    "int8, g_idx": lambda: grouped((11, 261), 8, (4, 20), g_idx=True),
    "int8, one column": lambda: grouped((9, 1), 8, (1, 1)),
    "8da4w by 6": lambda: int4((11, 270), 6),
    "mxfp4, a partial group": lambda: mxfp4((3, 261)),
}
CASES = USUAL | ODD
ONE_OF_EACH = ["Q4_K", "int4, g_idx", "8da4w", "mxfp4"]


def case(name):
    torch.manual_seed(zlib.crc32(name.encode()))
    return CASES[name]()


def finite_case(name):
    weight, expected = case(name)
    if name == "mxfp4":
        weight = replace(weight, parts={"block_scale": weight.parts["block_scale"] % 8 + 120})
        return weight, decode(weight)
    return weight, expected


def misaligned(tensor):
    """The same values, one element into a buffer."""
    return torch.cat((tensor.new_zeros(1), tensor.flatten()))[1:].view(tensor.shape)


def assert_same(got, wanted):
    torch.testing.assert_close(got.cpu(), wanted.cpu(), rtol=0, atol=0, equal_nan=True)


@pytest.fixture(scope="module")
def programs():
    pytest.importorskip("triton")
    return importlib.import_module("quant_core.kernels.triton_programs")


@pytest.fixture(scope="module")
def interpreted(programs):
    with without_gpu.interpreter() as call:
        yield call


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def decoder(request, programs):
    """Decodes a weight from the CPU, after `move` is applied to its tensors."""
    if request.param == "gpu":
        return lambda weight, dtype, move=torch.clone: programs.decode(weight.to(CUDA).map(move), dtype).cpu()
    call = request.getfixturevalue("interpreted")
    return lambda weight, dtype, move=torch.clone: call(without_gpu.decode_within_bounds, weight.map(move), dtype)


@pytest.mark.parametrize("name", CASES)
def test_random_bytes_decode_exactly(name, decoder):
    weight, expected = case(name)
    assert_same(decode(weight), expected)
    assert_same(decoder(weight, torch.float32), expected)
    assert_same(decoder(weight, torch.float16), expected.half())


@pytest.mark.parametrize("name", CASES)
def test_misaligned_views(name, decoder):
    weight, expected = case(name)
    assert_same(decoder(weight, torch.float16, misaligned), expected.half())


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_bfloat16_in_the_interpreter_which_truncates(name, interpreted):
    weight, expected = finite_case(name)
    got = interpreted(without_gpu.decode_within_bounds, weight, torch.bfloat16)
    torch.testing.assert_close(got, expected.bfloat16(), rtol=2**-7, atol=0)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_strided_tensors(name, decoder):
    weight, expected = case(name)
    assert_same(decoder(weight, torch.float32, lambda tensor: torch.stack((tensor, tensor), -1)[..., 0]), expected)


@pytest.mark.parametrize(
    "folder",
    [path for name in ("gguf_*", "ct_pack_*", "[cf]*_mxfp4", "exec*") for path in sorted(DATA.glob(f"formats/{name}"))],
    ids=lambda folder: folder.name,
)
def test_a_reference_decodes_as_its_own_library_decodes_it(folder, decoder):
    with torch.device("meta"):
        model = load_prequantized(Reference(with_tables=folder.name.startswith("executorch")), folder)
    key = "blocks.0.mlp.fc.weight"
    weight, wanted = unwrap(model.get_parameter(key)), load_file(folder / "expected.safetensors")[key]
    assert triton_decoders.TRITON_DECODE.applies(weight, CUDA)
    assert_same(decoder(weight, torch.float32).to(wanted.dtype), wanted)


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is free until it is touched")
@pytest.mark.parametrize(
    "make",
    [lambda: gguf_blocks("Q8_0", (8, 256)), lambda: grouped((8, 256), 8, (1, 32), True), lambda: mxfp4((8, 256))],
    ids=["gguf", "grouped", "mxfp4"],
)
@pytest.mark.ci
def test_offsets_past_32_bits(make, interpreted):
    weight, expected = make()
    assert_same(interpreted(without_gpu.decode_the_end, weight, 2**23 + 16), expected.half())


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_product(name, interpreted):
    weight, expected = finite_case(name)
    x, bias = torch.randn(2, 3, weight.shape[1]), torch.randn(weight.shape[0])
    output, launches = interpreted(without_gpu.multiply_as_on_a_gpu, x, weight, bias, True)
    assert launches == 1 and error(output, torch.nn.functional.linear(x, expected, bias)) < 1e-6


def test_8da4w_still_rounds_its_input(interpreted):
    (weight, expected), x = case("8da4w"), torch.randn(5, 288)
    output, launches = interpreted(without_gpu.multiply_as_on_a_gpu, x, weight, None, False)
    assert launches == 1 and error(output, multiply(x, weight, None)) < 1e-6 < 1e-3 < error(output, x @ expected.T)


@pytest.mark.parametrize("name", CASES)
def test_a_launch_is_planned_without_values_or_copies(name, programs):
    weight = case(name)[0]
    programs.plan(weight.to(torch.device("meta")), torch.empty(weight.shape, device="meta"))
    output = torch.empty(weight.shape)
    given = {tensor.data_ptr() for tensor in (output, weight.codes, *weight.parts.values())}
    assert {value.data_ptr() for value in programs.plan(weight, output).arguments if torch.is_tensor(value)} <= given


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_tensors_that_are_too_small_are_never_launched(name, programs):
    weight = case(name)[0]
    short = [replace(weight, parts={**weight.parts, key: part[:-1]}) for key, part in weight.parts.items() if part.ndim]
    for damaged in (replace(weight, codes=weight.codes[:-1]), *short):
        with pytest.raises(ValueError, match="shape"):
            programs.plan(damaged, torch.empty(weight.shape))


def compiled(programs, weight, dtype, architecture):
    return without_gpu.compile_for(programs.plan(weight, torch.empty(weight.shape, dtype=dtype)), architecture)


def compile_matrix():
    """Every case on the oldest and the newest architecture, and each program on the others. The dtypes take turns."""
    pairs = [(name, architecture) for name in CASES for architecture in (75, 120)]
    pairs += [(name, sm) for sm in (80, 86, 89, 90, 100) for name in ("Q4_K", "int4, g_idx", "mxfp4")]
    return [(*pair, DTYPES[(turn + turn // 3) % 3]) for turn, pair in enumerate(pairs)]


@pytest.mark.parametrize(("name", "architecture", "dtype"), compile_matrix(), ids=str)
@pytest.mark.ci
def test_it_compiles_for_nvidia(name, architecture, dtype, programs):
    weight = case(name)[0]
    kernel = compiled(programs, weight if name in USUAL else weight.map(misaligned), dtype, architecture)
    ptx = kernel.asm["ptx"]
    assert kernel.asm["cubin"] and f".target sm_{architecture}" in ptx
    assert ".ftz" not in ptx and "cvt.rz" not in ptx  # Either would round otherwise than torch.
    if name in USUAL:
        assert kernel.metadata.shared == 0 and ".local" not in ptx
        assert set(re.findall(r"st\.global\S*", ptx)) == {"st.global.v4.b32"}


@pytest.mark.parametrize(
    ("name", "architecture"), [("Q4_K", "gfx1100"), ("int4, g_idx", "gfx942"), ("mxfp4", "gfx1201")]
)
def test_it_compiles_for_amd(name, architecture, programs):
    if "amd" not in importlib.import_module("triton.backends").backends:
        pytest.skip("needs Triton's AMD backend")
    assert compiled(programs, case(name)[0], torch.bfloat16, architecture).asm["hsaco"]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_it_is_offered_on_a_gpu_only(name):
    weight = case(name)[0]
    assert NAME in describe_kernel(weight, CUDA, torch.float16, weight_only=True)
    assert NAME in describe_kernel(weight, CUDA, torch.float16)
    for other in ("cpu", "mps"):
        assert NAME not in describe_kernel(weight, torch.device(other), torch.float16, weight_only=True)


def test_other_widths_and_scales_are_left_to_torch():
    weight = case("int4 by 128")[0]
    three_bits = replace(weight, settings={**weight.settings, "bits": 3})
    doubles = replace(weight, parts={"scale": weight.parts["scale"].double()})
    assert {describe_kernel(other, CUDA, torch.float16) for other in (three_bits, doubles)} == {choice.DECODE.name}


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's driver starts where there is a GPU")
def test_a_triton_that_cannot_start_is_named_with_its_error(programs):
    assert re.search(r"Triton .*\w+Error: ", triton_decoders.triton_fault())


WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
from dataclasses import replace
import torch
from quant_core.kernels import choice, triton_decoders
from quant_core.packed import Packed

anywhere = {"applies": lambda *_: True, "missing_support": lambda _: triton_decoders.triton_fault()}
choice.KERNELS["mxfp4"] = [replace(triton_decoders.TRITON_DECODE, **anywhere)]
codes, scales = torch.full((1, 16), 0x77, dtype=torch.uint8), torch.full((1, 1), 128, dtype=torch.uint8)
weight = Packed("mxfp4", (1, 32), torch.float32, codes, {"block_scale": scales})
print(choice.multiply(torch.ones(1, 32), weight, None).item())
print(choice.describe_kernel(weight, torch.device("cpu"), torch.float32), file=sys.stderr)
"""


def test_without_triton_the_library_imports_and_torch_decodes():
    command = [sys.executable, "-c", WITHOUT_TRITON]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    assert float(result.stdout) == 32 * 6 * 2
    assert "needs Triton" in result.stderr and f"{choice.DECODE.name} (fallback" in result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_bfloat16_is_exact_on_a_gpu(name, programs):
    weight, expected = case(name)
    assert_same(programs.decode(weight.to(CUDA), torch.bfloat16), expected.bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_product_replays_in_a_cuda_graph(name, programs):
    weight, expected = finite_case(name)
    weight, x = weight.to(CUDA), torch.zeros(4, weight.shape[1], device=CUDA)
    multiply(x, weight, None, weight_only=True)
    assert describe_kernel(weight, CUDA, x.dtype, weight_only=True) == NAME
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = multiply(x, weight, None, weight_only=True)
    x.normal_()
    graph.replay()
    assert error(output, x.cpu() @ expected.T) < 2e-3


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Q8_0", "int8 by row", "mxfp4"])
@pytest.mark.ci
def test_offsets_past_32_bits_on_a_gpu(name, programs):
    if torch.cuda.mem_get_info(CUDA)[0] < 8 << 30:
        pytest.skip("needs 8 GiB of free GPU memory")
    small, expected = case(name)
    copies = 2**31 // expected.numel() + 2
    weight = small.to(CUDA).map(lambda tensor: tensor.repeat(copies, 1) if tensor.ndim == 2 else tensor)
    output = programs.decode(replace(weight, shape=(len(expected) * copies, small.shape[1])), torch.float16)
    assert_same(output[-len(expected) :], expected.half())
