"""Sum the Hessian of one layer input in RAM, while copying as little as possible from the GPU."""

import copy
import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from ..solvers.hessians import Hessian
from ..support.devices import CPU, on_device_or_cpu
from ..support.precision import without_tf32
from .record import SAMPLE_TOKENS
from .triangles import hessian_of, to_triangles

_PIECE = 1 << 24
_GOLDEN = 0.6180339887
"""The multiples of this ratio pick calls evenly, whatever the number of steps or of prompts that take turns."""


@dataclass(frozen=True)
class SummingSchedule:
    """How the cost of summing is kept down."""

    waiting_bytes: int = 0
    """The RAM per column for inputs with few tokens. They wait there, since copying them is cheaper than a Hessian."""
    share: float = 1.0
    """The share of the calls that are summed, for inputs that are too long to wait."""


def _resampled(tokens: Tensor | None, seen: int, x: Tensor) -> Tensor:
    """Update a uniform random sample of the `seen` earlier tokens, so that it also covers those of `x`."""
    seen, generator = 0 if tokens is None else seen, torch.Generator("cpu").manual_seed(seen)
    drawn = torch.randint(-seen, len(x), (SAMPLE_TOKENS,), generator=generator, device="cpu")
    new = x[drawn.clamp(min=0).to(x.device)].to("cpu", torch.bfloat16)
    return new if tokens is None else torch.where(drawn[:, None] < 0, tokens, new)


def _products(x: Tensor, side: int, device: torch.device) -> Tensor:
    total = torch.zeros(x.shape[1] // side, side, side, dtype=torch.float32, device=device)
    with torch.autocast(device.type, enabled=False), without_tf32():
        for piece in x.split(max(1, _PIECE // x.shape[1])):
            blocks = piece.to(device).float().unflatten(1, (len(total), -1)).transpose(0, 1)
            total.baddbmm_(blocks.mT, blocks)
    return to_triangles(total).to("cpu")


class HessianAccumulator:
    """The running sum of `x.T @ x` in diagonal blocks, and a sample of the tokens."""

    def __init__(
        self,
        side: int,
        schedule: SummingSchedule,
        turn: int,
        earlier: Hessian | None = None,
        tokens: Tensor | None = None,
    ) -> None:
        """Accumulators with different `turn`s skip different calls. `earlier` and its `tokens` are added to."""
        self._side, self._schedule, self._turn = side, schedule, turn
        self._total: Tensor | None = None
        self._waiting: list[Tensor] = []
        self._device, self._calls, self._samples = CPU, 0, 0
        self.tokens = tokens
        if earlier:
            self._total, self._side, self._samples = to_triangles(earlier.copy_on(CPU)), earlier.side, earlier.samples

    def add(self, x: Tensor) -> None:
        """`x` is [tokens, width]."""
        room = min(self._schedule.waiting_bytes, 4 * self._side) * x.shape[1]
        is_short, self._device, self._calls = 2 * x.nbytes <= room, x.device, self._calls + 1
        if not is_short and self._calls > 1 and (self._calls + self._turn) * _GOLDEN % 1 >= self._schedule.share:
            return
        self.tokens, self._samples = _resampled(self.tokens, self._samples, x), self._samples + len(x)
        if not is_short:
            self._sum(x)
            return
        if sum(earlier.nbytes for earlier in self._waiting) + x.nbytes > room:
            self._flush()
        self._waiting.append(x.to("cpu", copy=True))

    def _sum(self, x: Tensor) -> None:
        with torch.inference_mode():  # Only this mode may write to both normal and inference tensors.
            part = on_device_or_cpu(functools.partial(_products, x, self._side), self._device)[0]
            self._total = part if self._total is None else self._total.add_(part)

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            self._sum(torch.cat(waiting))

    def copy(self) -> "HessianAccumulator":
        other = copy.copy(self)
        other._total, other._waiting = None if self._total is None else self._total.clone(), list(self._waiting)
        return other

    def hessian(self) -> Hessian | None:
        self._flush()
        return None if self._total is None else hessian_of(self._total, self._samples)
