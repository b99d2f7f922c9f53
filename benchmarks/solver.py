"""Count the operations that GPTQ launches per column. On a GPU, launching them takes longer than running them."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from timing import print_table
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from quant_core import QUANT_METHODS, QuantizeConfig, calibrate

WIDTHS, ROWS = (1024, 1024, 3072), 64
"""A CPU splits a tall weight to fit its cache. With this few rows it does not, and so launches as a GPU does."""


class Launches(TorchDispatchMode):
    """Counts every operation that is not a view, allocations included."""

    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not function.is_view
        return function(*args, **(kwargs or {}))


class _Layers(nn.ModuleList):
    """Linear layers of different widths that all read the same input."""

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [layer(x[:, : layer.in_features]) for layer in self]


def _layers(device: torch.device) -> _Layers:
    torch.manual_seed(0)
    return _Layers(nn.Linear(width, ROWS, bias=False) for width in WIDTHS).to(device).requires_grad_(False)


def launches_per_column(methods: Sequence[str], device: torch.device) -> None:
    source, width = _layers(device), max(WIDTHS)
    mixing = torch.randn(width, width) * torch.arange(1, width + 1)[:, None] ** -0.7
    seen, new = (torch.randn(4608, width) @ mixing).to(device).split([4096, 512])
    calibration, expected, rows = calibrate(source, [seen], probes=0), torch.cat(source(new)), []
    for method in methods:
        if method in QUANT_METHODS and QUANT_METHODS[method].config_factory({}).takes_calibration:
            model = _layers(device)
            with Launches() as launches:
                QuantizeConfig(method).quantize_model(model, calibration=calibration)
            weights = [cast(Any, layer).weight.dequantize() for layer in model]
            got = torch.cat([new[:, : weight.shape[1]] @ weight.t() for weight in weights])
            error = (got - expected).norm() / expected.norm()
            rows.append([f"`{method}`", f"{launches.count / sum(WIDTHS):.1f}", f"{error:.3%}"])
    title = f"Quantizing layers of {', '.join(map(str, WIDTHS))} inputs with a calibration"
    print_table(title, ["Method", "Launches for each column", "Output error on new inputs"], rows)
