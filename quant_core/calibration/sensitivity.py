"""Measure each layer's sensitivity, the share of noise in its weight that reaches the output, in one backward pass.

A random direction is sent back from the output. The expected square of the gradient that arrives at a layer's output is
the power with which noise there reaches the model's output (Hutchinson, 1989). Noise in a weight is taken to be
independent, with a power in proportion to that of its row.

All tokens meet the same noisy weight. The part of the input that they have in common therefore gets the same error in
each of them, and those errors add up in amplitude, not in power. That matters for a prompt's nearly equal tokens.
"""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..support.cancel import check_cancel
from ..tensor import to_float
from .replay import Replay, blocks_of, tensors_in

WeightAccess = Callable[[Any, Tensor], AbstractContextManager[Tensor]]
"""Gives a layer's weight, on the device of the tensor, for as long as the context lasts."""
_OUTLIER = 2


def own_weight(layer: Any, like: Tensor) -> AbstractContextManager[Tensor]:
    return nullcontext(layer.weight)


def _power(matrix: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrix, dim=-1, dtype=torch.float32).square()


def _by_sequence(tensor: Tensor) -> Tensor:
    """Return the tensor as [sequence, token, feature]. The rows of a matrix are taken to be unrelated."""
    return tensor.flatten(1, -2) if tensor.ndim > 2 else tensor.reshape(-1, 1, tensor.shape[-1])


def _input_powers(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the power of the mean token of each sequence, and the power that each token has beyond that."""
    x = _by_sequence(x)
    common = _power(x.mean(1, dtype=torch.float32))
    return common, (_power(x) - common[:, None]).clamp_(min=0)


class _Product(torch.autograd.Function):
    """A Linear that fetches its weight again for the backward pass, so that an offloaded model stays offloaded.

    `anchor` requires a gradient, so the backward pass reaches every layer even if its input requires none.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, forward: Callable[[Tensor], Tensor], backward: Any) -> Tensor:
        with torch.inference_mode():
            ctx.backward_of, ctx.power, output = backward, _input_powers(x), forward(x)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with torch.inference_mode():
            passed_on = ctx.backward_of(gradient, ctx.power)
        return passed_on.clone() if ctx.needs_input_grad[0] else None, torch.zeros((), device="cpu"), None, None


@contextmanager
def _forward_through(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = functools.partial(wrapper, module.forward)
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


def without_outliers(probes: Sequence[Mapping[str, float]]) -> list[dict[str, float]]:
    """Scale down each probe whose total is far above the median.

    Sometimes an input lies at a tipping point, such as a tie between two attention sinks. Its gradient is then a
    hundred times the usual one, although the real harm levels off, and it alone would decide where the bytes go.
    """
    totals = [sum(probe.values()) for probe in probes]
    factors = []
    for probe, total in zip(probes, totals, strict=True):  # Each of a CLIP's encoders has probes of its own.
        alike = [other for each, other in zip(probes, totals, strict=True) if not probe.keys().isdisjoint(each)]
        most = _OUTLIER * statistics.median(alike or [0])
        factors.append(most / total if total > most > 0 else 1)
    return [{name: value * factor for name, value in p.items()} for p, factor in zip(probes, factors, strict=True)]


def measure_sensitivity(
    model: nn.Module,
    arguments: tuple[Any, Any],
    layers: Mapping[str, nn.Module],
    weight_of: WeightAccess,
    seed: int,
    observe: Callable[[str, Tensor], None] = lambda name, gradient: None,
) -> dict[str, float]:
    """Return the sensitivity of each layer that the backward pass reaches.

    `arguments` are the model's args and kwargs. `observe` is given the gradient at each layer's output.
    """
    noise: dict[str, float] = {}

    def backward(name: str, gradient: Tensor, input_powers: tuple[Tensor, Tensor]) -> Tensor:
        check_cancel()
        observe(name, gradient)
        with weight_of(layers[name], gradient) as weight:
            weight = to_float(weight, gradient.dtype) if isinstance(weight, QuantizedTensor) else weight.to(gradient)
            (common, own), row_powers = input_powers, _power(weight) / weight.shape[1]
            tokens = _by_sequence(gradient).float()
            arriving = (tokens.sum(1).square() @ row_powers * common).sum() + (tokens.square() @ row_powers * own).sum()
            noise[name] = noise.get(name, 0.0) + arriving.item()
            return gradient @ weight

    def linear(name: str, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        return _Product.apply(input, anchor, forward, functools.partial(backward, name))

    replay, generator = Replay(), torch.Generator().manual_seed(seed % 2**63)
    with ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(_forward_through(layer, functools.partial(linear, name)))
        for block in blocks_of(model):
            stack.enter_context(_forward_through(block, replay.block))
        stack.enter_context(torch.inference_mode(False))
        anchor = torch.zeros((), device="cpu", requires_grad=True)
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), arguments)
        with replay.tracking():
            outputs = [output for output in tensors_in(model.forward(*args, **kwargs)) if output.requires_grad]
        if not outputs:
            raise RuntimeError("no gradient reaches its output")
        directions = [torch.randn(output.shape, generator=generator, device="cpu").to(output) for output in outputs]
        with torch.autograd.set_multithreading_enabled(False):  # Cancel and the host's streams belong to this thread.
            torch.autograd.grad(outputs, anchor, directions)
    signal = sum(_power(output.detach().flatten()).item() for output in outputs)
    if not (signal > 0 and sum(noise.values()) < float("inf")):
        raise RuntimeError("its gradients are not finite, or its output is zero")
    return {name: value / signal for name, value in noise.items()}
