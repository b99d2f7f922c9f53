"""Benchmark of comfy-kitchen's LoKr and LoHa bypasses on an int8 layer, against patching the dequantized weight."""

import functools
import importlib
from collections.abc import Sequence

import torch
from timing import medians, print_table
from torch import Tensor, nn

WIDTH, FACTOR, RANK = 3072, 8, 16


def bypass_speeds(device: torch.device, dtype: torch.dtype, counts: Sequence[int], rounds: int) -> None:
    from quant_core import QuantizeConfig
    from quant_core.kernels import linear

    kitchen = importlib.import_module("comfy_kitchen.adapters")
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False, device=device, dtype=dtype))
    QuantizeConfig(method="comfy_kitchen_int8_w8a8").quantize_model(model)
    weight = model.get_parameter("0.weight")
    shapes = {"lokr": [(FACTOR,) * 2, (WIDTH // FACTOR,) * 2], "loha": [(WIDTH, RANK), (RANK, WIDTH)] * 2}

    def decoded(kind: str, x: Tensor, factors: list[Tensor]) -> Tensor:
        return linear(x, getattr(kitchen, f"{kind}_merge")(weight.dequantize(), *factors))

    def beside(kind: str, x: Tensor, factors: list[Tensor]) -> Tensor:
        return getattr(kitchen, f"{kind}_bypass")(x, *factors, base=linear(x, weight))

    rows = []
    for kind, sides in shapes.items():
        factors, ratios = [torch.randn(shape, device=device, dtype=dtype) for shape in sides], []
        for count in counts:
            x = torch.randn(count, WIDTH, device=device, dtype=dtype)
            times = medians(
                {f.__name__: functools.partial(f, kind, x, factors) for f in (decoded, beside)}, device, rounds
            )
            ratios.append(f"{times['decoded'] / times['beside']:.2f}")
        rows.append([f"`{kind}_bypass`", *ratios])
    title = f"Speed against patching the decoded weight: int8 Linear {WIDTH} x {WIDTH}"
    print_table(title, ["", *(f"{count} tokens" for count in counts)], rows)
