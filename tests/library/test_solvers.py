"""Scale search and error feedback, in every layout that takes them."""

import functools

import bitsandbytes as bnb
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from toy import LOW_RANK, METHODS, RUNGS, error, is_four_bit, quantized_layer

from quant_core import QUANT_METHODS, QuantizeConfig
from quant_core.layouts import decode
from quant_core.layouts.codes import E2M1_VALUES
from quant_core.registry import build_backend, method_options
from quant_core.solvers.gptq import gptq
from quant_core.solvers.grids import CodebookGrid, Integers, Nvfp4Grid
from quant_core.solvers.hessians import Hessian, regularized
from quant_core.solvers.narrow_grid import NarrowGrid
from quant_core.support.precision import without_tf32
from quant_core.tensor import wrap

VARIANTS = [
    ("bitsandbytes_nf4", {"compress_statistics": False}),
    ("bitsandbytes_nf4", {"blocksize": 1024}),
    ("compressed_tensors_int4", {"symmetric": False}),
    ("compressed_tensors_int4", {"group_size": 16}),
    ("compressed_tensors_int4", {"group_size": -1}),
    ("compressed_tensors_fp8", {"strategy": "block"}),
    ("comfy_kitchen_int8_w8a8", {"convrot": False, "per_channel": False}),
]
CASES = [(name, {}) for name in QUANT_METHODS if name != LOW_RANK] + VARIANTS
SEARCHING = [case for case in CASES if "scale_search" in [option.name for option in method_options(case[0])]]
CALIBRATING = [case for case in CASES if build_backend(case[0], {}).config.takes_calibration]


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **(kwargs or {}))


def config(method, **options):
    return build_backend(method, options).config


def heavy_tailed(rows=64, columns=512):
    return torch.distributions.StudentT(5).sample((rows, columns)) * 0.02


@functools.cache
def activations(columns=512):
    """Correlated inputs with a few loud channels: some to calibrate on, and others to test on."""
    generator = torch.Generator().manual_seed(1)
    mixing = torch.randn(columns, columns, generator=generator) * torch.arange(1, columns + 1)[:, None] ** -0.7
    mixing[:, ::37] *= 8
    return (torch.randn(4096, columns, generator=generator) @ mixing).split([3584, 512])


def inputs_of(x, blocks=1):
    return Hessian(torch.stack([part.t() @ part for part in x.chunk(blocks, dim=1)]), len(x))


def form(packed):
    tensors = {"": packed.codes, **packed.parts}
    return packed.layout, packed.settings, {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def test_the_four_bit_and_int8_methods_take_a_calibration():
    wanted = {name for name in METHODS if is_four_bit(name) or "_int" in name}
    assert wanted <= {name for name, _ in CALIBRATING}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("method", "options"), SEARCHING)
def test_search_lowers_the_error_in_the_same_layout(method, options, dtype):
    weight = heavy_tailed().to(dtype)
    plain, searched = (config(method, **options, scale_search=on).pack(weight, dtype) for on in (False, True))
    assert form(searched) == form(plain)
    assert error(decode(searched), weight) <= error(decode(plain), weight) * (0.97 if is_four_bit(method) else 1.002)


def test_nvfp4_search_is_as_good_as_trying_every_scale():
    weight = heavy_tailed(16, 256)
    packed = config("fouroversix_nvfp4", scale_search=True).pack(weight, weight.dtype)
    scales = torch.arange(1, 127, dtype=torch.uint8).view(torch.float8_e4m3fn).float() * packed.parts["scale"]
    values = scales[:, None] * torch.tensor(E2M1_VALUES)
    best = (weight.abs().view(-1, 16, 1, 1) - values).square().amin(3).sum(1).amin(1).sum()
    assert best * 0.9999 <= (decode(packed) - weight).square().sum() <= best * 1.01


@pytest.mark.parametrize("nested", [False, True])
def test_bitsandbytes_multiplies_by_negative_scales(nested, caplog):
    layer, x = nn.Linear(256, 96), torch.randn(5, 256)
    packed = quantized_layer("bitsandbytes_nf4", layer, scale_search=True, compress_statistics=nested)
    tensors, _ = QuantizeConfig("bitsandbytes_nf4").flatten_state_dict(packed.state_dict())
    parts = {key: value for key, value in tensors.items() if key.startswith("weight.")}
    state = bnb.nn.Params4bit.from_prequantized(tensors["weight"], parts, device="cpu").quant_state
    scales = bnb.functional.dequantize_blockwise(state.absmax, state.state2) + state.offset if nested else state.absmax
    assert 0.3 < (scales < 0).float().mean() < 0.7
    assert error(bnb.functional.dequantize_4bit(tensors["weight"], state), packed.weight.dequantize()) < 1e-6
    assert error(packed(x), nn.functional.linear(x, packed.weight.dequantize(), layer.bias)) < 1e-5
    assert "failed" not in caplog.text


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("method", "options"), CALIBRATING)
def test_feedback_lowers_the_output_error_on_new_inputs(method, options, device):
    weight, (seen, new) = heavy_tailed().bfloat16().to(device), activations()
    before, chosen = weight.clone(), config(method, **options)
    plain = chosen.pack(weight, weight.dtype)
    errors = []
    for packed in (plain, *(chosen.pack_calibrated(weight, weight.dtype, inputs_of(seen, n))[0] for n in (8, 1))):
        assert form(packed) == form(plain)
        errors.append(error(new @ decode(packed).cpu().t(), new @ weight.float().cpu().t()))
    assert errors[0] * 0.8 > errors[1] > errors[2] and torch.equal(weight, before)


@pytest.mark.parametrize("method", [name for name, options in CALIBRATING if name in METHODS and not options])
def test_a_calibrated_weight_runs_and_is_saved_like_any_other(method, caplog):
    layer, (seen, new) = nn.Linear(512, 64), activations()
    settings = QuantizeConfig(method)
    weight, note = settings.backend.config.pack_calibrated(layer.weight.detach(), torch.float32, inputs_of(seen))
    packed = settings.backend.around(wrap(weight), layer, layer.weight.device)
    assert note == "calibrated"
    assert error(packed(new), layer(new)) < error(quantized_layer(method, layer)(new), layer(new))
    assert "failed" not in caplog.text
    state = settings.unflatten_state_dict(*settings.flatten_state_dict(packed.state_dict(prefix="0.")))
    assert torch.equal(state["0.weight"].dequantize(), packed.weight.dequantize())


def test_feedback_gives_the_codes_of_the_gptq_paper():
    """Algorithm 1 of Frantar et al., with the inverse Hessian updated column by column, in float64."""
    weight, inputs = heavy_tailed(24, 96), inputs_of(activations(96)[0])
    scale = weight.abs().amax(1) / 7
    got = gptq(inputs, weight, Integers(96, -7, 7), qparams=scale[None]).levels

    hessian, rest, wanted = regularized(inputs, weight.device)[0].double(), weight.double(), torch.empty_like(weight)
    inverse = hessian.inverse()
    for column in hessian.diag().argsort(descending=True):
        wanted[:, column] = (rest[:, column] / scale).round().clamp(-7, 7).float()
        rest -= torch.outer((rest[:, column] - wanted[:, column] * scale) / inverse[column, column], inverse[column])
        inverse -= torch.outer(inverse[column], inverse[column]) / inverse[column, column]
    assert (got == wanted).float().mean() > 0.995


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (None, "no input"),
        (inputs_of(torch.zeros(9, 64)), "singular"),
        (inputs_of(torch.linspace(-1, 2, 64).repeat(9, 1)), "singular"),
        (Hessian(torch.eye(64)[None] * 4 - 3, 1000), "singular"),
        (Hessian(torch.full((1, 64, 64), torch.nan), 1000), "singular"),
    ],
)
def test_unusable_statistics_fall_back_to_the_search(inputs, cause):
    weight = heavy_tailed(16, 64)
    packed, note = config("fouroversix_nvfp4").pack_calibrated(weight, weight.dtype, inputs)
    assert note.startswith("scale search only") and cause in note
    assert torch.equal(
        decode(packed), decode(config("fouroversix_nvfp4", scale_search=True).pack(weight, weight.dtype))
    )


def test_a_factorisation_that_fails_narrowly_is_tried_again_with_more_damping():
    """Rounding leaves such statistics: two loud inputs whose correlation comes out a little above 1."""
    seen, new = (torch.cat((x[:, :1].repeat(1, 2) * 3000, x[:, 2:]), dim=1) for x in activations(64))
    inputs = Hessian(inputs_of(seen).covariance, 10**12)
    inputs.covariance[0, [0, 1], [1, 0]] *= 1.01
    assert torch.linalg.cholesky_ex(regularized(inputs, seen.device)).info.all()
    weight, method = heavy_tailed(16, 64), config("fouroversix_nvfp4")
    packed, note = method.pack_calibrated(weight, weight.dtype, inputs)
    errors = [error(new @ decode(each).t(), new @ weight.t()) for each in (packed, method.pack(weight, weight.dtype))]
    assert note == "calibrated" and errors[0] < errors[1]


@pytest.mark.parametrize(
    "switch_on",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
    ids=["overall", "allow_tf32", "one backend", "all backends"],
)
def test_tf32_is_off_while_solving_and_put_back_however_it_was_switched_on(switch_on):
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    try:
        switch_on()
        before = [backend.fp32_precision for backend in backends]
        with without_tf32():
            assert not torch.backends.cuda.matmul.allow_tf32 and torch.get_float32_matmul_precision() == "highest"
        assert [backend.fp32_precision for backend in backends] == before and before[0] == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")
        for backend in (torch.backends, *backends):
            backend.fp32_precision = "none"


@pytest.mark.parametrize("method", ["comfy_kitchen_int8_w8a8", *RUNGS.values(), "fouroversix_nvfp4"])
def test_a_column_takes_at_most_five_launches(method):
    weight, inputs = heavy_tailed(16), inputs_of(activations()[0])
    with Launches() as launches:
        assert config(method).pack_calibrated(weight, weight.dtype, inputs)[1] == "calibrated"
    assert 2 * 512 < launches.count <= 5 * 512


@pytest.mark.parametrize("kind", [3, 4, 5, 6, "e2m1"])
def test_the_look_up_for_a_column_finds_the_nearest_value_that_can_be_stored(kind):
    """Also for weights that feedback has taken well past the largest level."""
    weights = torch.rand(2, 16, 1, 300) * 800 - 400
    scales = torch.randint(8, 127, (2, 1, 5, 300), dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    if kind == "e2m1":
        grid, scales = Nvfp4Grid(16), scales.clamp(min=2)
        levels = torch.tensor([*E2M1_VALUES, *(-value for value in E2M1_VALUES)]) * scales[..., None]
    else:
        grid = NarrowGrid.for_weight(kind, torch.randn(4, 256), 256)
        levels = (grid.codebook * scales[..., None]).round().clamp(-127, 127)
    columns = grid.columns(weights, scales)
    got = torch.cat([columns.nearest(index) for index in range(16)], dim=1) * columns.unit
    assert (got[..., None] == levels).any(-1).all()
    torch.testing.assert_close((got - weights).abs(), (levels - weights[..., None]).abs().amin(-1), rtol=0, atol=1e-3)


def test_a_handful_of_samples_does_little_harm():
    weight, seen, new = heavy_tailed(), torch.randn(4, 512), torch.randn(512, 512)
    seen[:, :100] = 0
    calibrated = config("fouroversix_nvfp4").pack_calibrated(weight, weight.dtype, inputs_of(seen))[0]
    plain = config("comfy_kitchen_nvfp4").pack(weight, weight.dtype)
    assert error(new @ decode(calibrated).t(), new @ weight.t()) < 1.25 * error(
        new @ decode(plain).t(), new @ weight.t()
    )


@pytest.mark.parametrize(("method", "options"), CALIBRATING)
def test_zeros_and_wide_ranges_stay_finite(method, options):
    inputs, weight = inputs_of(activations(256)[0]), heavy_tailed(32, 256)
    weight[0], weight[1], weight[2, :128] = weight[0] * 1e4, weight[1] * 1e-6, 0
    for values in (weight.half(), torch.zeros_like(weight).half()):
        decoded = wrap(config(method, **options).pack_calibrated(values, values.dtype, inputs)[0]).dequantize()
        assert (decoded.float() - values).norm() <= 0.5 * values.float().norm() + 1e-9


def test_a_scale_of_zero_harms_no_other_block_of_its_row():
    """bitsandbytes rounds its scales before any weight, and that of a block of zeros can come out as 0."""
    weight, inputs = heavy_tailed(8, 64), inputs_of(activations(64)[0])
    weight[:, :32] = 0
    scales = weight.view(-1, 32).abs().amax(1)
    rounded = gptq(inputs, weight, CodebookGrid(32, torch.linspace(-1, 1, 255), signed=False), qparams=scales[None])
    assert error(rounded.levels * scales.view(8, 2).repeat_interleave(32, dim=1), weight) < 0.05


def test_blocks_that_cross_rows():
    weight, (seen, new) = heavy_tailed(33, 81), activations(81)
    plain = config("bitsandbytes_nf4").pack(weight, weight.dtype)
    packed = config("bitsandbytes_nf4").pack_calibrated(weight, weight.dtype, inputs_of(seen))[0]
    assert form(packed) == form(plain)
    assert error(new @ decode(packed).t(), new @ weight.t()) < 0.7 * error(new @ decode(plain).t(), new @ weight.t())
