"""One Flux-sized Linear: the default method's speed beside its peers, and every method's size and error."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from timing import medians, print_table
from torch import nn

from quant_core import QUANT_METHODS, QuantError, QuantizeConfig
from quant_core.kernels import describe_kernel
from quant_core.libraries import require
from quant_core.measure import relative_error
from quant_core.planning.plan import DEFAULT_METHOD
from quant_core.tensor import unwrap

WIDTH = 3072


def int8_speed(device: torch.device, dtype: torch.dtype, tokens: int, rounds: int) -> None:
    layer = nn.Linear(WIDTH, WIDTH, device=device, dtype=dtype).requires_grad_(False)
    x = torch.randn(tokens, WIDTH, device=device, dtype=dtype)
    ours = QuantizeConfig(DEFAULT_METHOD).quantize_model(nn.Sequential(layer))
    kitchen = QuantizedTensor.from_float(layer.weight, "TensorWiseINT8Layout", per_channel=True, convrot=True)
    ao, theirs = require("torchao.quantization"), nn.Sequential(copy.deepcopy(layer))
    ao.quantize_(theirs, ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    weight = unwrap(ours[0].weight)
    baseline = str(dtype).removeprefix("torch.")
    contenders: dict[str, Callable[[], object]] = {
        baseline: lambda: layer(x),
        f"`{DEFAULT_METHOD}`, rotation included": lambda: ours(x),
        "comfy-kitchen's own path, rotation included": lambda: nn.functional.linear(x, kitchen, layer.bias),
        "torchao int8 W8A8, no rotation": lambda: theirs(x),
        "`torch._int_mm` alone": functools.partial(torch._int_mm, x.to(torch.int8), weight.codes.t()),
    }
    times = medians(contenders, device, rounds)
    rows = [[name, f"{1000 * seconds:.1f}", f"{times[baseline] / seconds:.2f}"] for name, seconds in times.items()]
    print_table(f"Linear {WIDTH} x {WIDTH}, {tokens} tokens", ["", "ms", f"Speed against {baseline}"], rows)
    print(f"\nKernel: {describe_kernel(weight, device, dtype)}")


def size_and_error(device: torch.device) -> None:
    layer = nn.Linear(WIDTH, WIDTH, bias=False, device=device, dtype=torch.bfloat16).requires_grad_(False)
    layer.weight.copy_(torch.distributions.StudentT(6).sample((WIDTH, WIDTH)) * 0.02)
    rows = []
    for method in QUANT_METHODS:
        try:
            packed: Any = QuantizeConfig(method).quantize_model(nn.Sequential(layer))[0].float()
        except QuantError:
            rows.append([f"`{method}`", "cannot run here", ""])
            continue
        share = packed.state_dict()["weight"].nbytes / layer.weight.nbytes
        rows.append([f"`{method}`", f"{share:.1%}", f"{relative_error(layer.weight, packed.weight.dequantize()):.2%}"])
    print_table(f"A {WIDTH} x {WIDTH} weight from Student's t(6)", ["Method", "Share of bf16", "Weight error"], rows)
