import math

import pytest
import torch
from torch import nn
from toy import error, quantized_layer

RULES = ["mse", "mae", "abs_max", "static_6", "static_4"]
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float().tolist()


def nearest(value, grid):
    """Ties go to the even code."""
    return grid[min(range(len(grid)), key=lambda code: (abs(grid[code] - value), code % 2))]


def rounded_block(block, scale):
    return [math.copysign(nearest(abs(value) / scale, E2M1) * scale, value) if scale else 0.0 for value in block]


def reference_nvfp4(weight, rule):
    """The algorithm as the paper gives it, one block at a time, in Python floats."""
    unit = weight.abs().max().item() / {"static_6": 6 * 448, "static_4": 4 * 448}.get(rule, 6 * 256)
    measure = {"mse": lambda e: sum(x * x for x in e), "mae": sum}.get(rule, max)
    result = []
    for block in weight.reshape(-1, 16).tolist():
        versions = []
        for target in {"static_6": [6], "static_4": [4]}.get(rule, [6, 4]):
            version = rounded_block(block, nearest(max(map(abs, block)) / target / unit, E4M3) * unit)
            versions.append((measure([abs(a - b) for a, b in zip(version, block, strict=True)]), version))
        result.append(min(versions, key=lambda item: item[0])[1])
    return torch.tensor(result).view(weight.shape)


def layer_of(weight):
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight.data = weight
    return layer


def heavy_tailed(rows, columns):
    return torch.distributions.StudentT(4).sample((rows, columns)) * 0.02


def decoded(method, weight, **options):
    return quantized_layer(method, layer_of(weight), **options).weight.dequantize()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("size", [1, 1e-20])
def test_nvfp4_matches_the_plain_reference(rule, size):
    weight = heavy_tailed(48, 160) * size
    weight[5, 16:32] = 0
    weight[7] *= 1e-5
    got, wanted = decoded("fouroversix_nvfp4", weight, scale_rule=rule), reference_nvfp4(weight, rule)
    torch.testing.assert_close(got, wanted, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("rule", "target"), [("static_6", 6), ("static_4", 4)])
def test_mxfp4_matches_the_plain_reference(rule, target):
    weight = heavy_tailed(20, 96).bfloat16().float()  # Coarse values, so that ties occur.
    blocks = weight.view(-1, 32).tolist()
    wanted = [rounded_block(b, 2.0 ** math.ceil(math.log2(max(map(abs, b)) / target))) for b in blocks]
    assert torch.equal(decoded("fouroversix_mxfp4", weight, scale_rule=rule), torch.tensor(wanted).view(20, 96))


@pytest.mark.parametrize("draw", [torch.randn, heavy_tailed])
def test_it_beats_plain_nvfp4(draw):
    weight = draw(1024, 1024)
    plain = error(decoded("comfy_kitchen_nvfp4", weight), weight)
    assert error(decoded("fouroversix_nvfp4", weight), weight) < 0.95 * plain
    assert error(decoded("fouroversix_nvfp4", weight, scale_rule="static_6"), weight) == pytest.approx(plain, rel=1e-3)
