"""Find the layers that get the same input, as q, k and v do, so that they can share one Hessian.

Inputs are compared by value, since a model may compute one twice, or change a tensor between two layers. An input is
added to its group's Hessian once every layer of the group has received it. A layer that receives a different input
leaves the group, and takes a copy of the Hessian with it.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..errors import QuantError
from .moments import HessianAccumulator

_MOST_TOKENS = 16384
"""The most tokens that are used from one call. A video has several times as many, but they are much alike."""
_PIECE = 1 << 24


def fingerprint(name: str, x: Tensor) -> int:
    """Return a hash that is equal for equal inputs. Raises if a value is not finite."""
    sums = sum(piece.sum(0, dtype=torch.float32) for piece in x.split(max(1, _PIECE // x.shape[1])))
    marks = torch.cat([sums, *(x[row].float() for row in (0, len(x) // 2, -1))]).cpu()  # type: ignore[list-item]
    if not marks.isfinite().all():
        raise QuantError(
            f"The input of {name} holds NaN or infinite values, so there is nothing to calibrate on. Check that "
            "the float model works with these prompts and settings; if it overflows in float16, run it in bfloat16."
        )
    # Unrelated layers can all get zeros, as from an empty prompt, so zeros never put two layers in one group.
    return hash((len(x), marks.numpy().tobytes() if marks.any() else name))


def _sampled(x: Tensor, seed: int) -> Tensor:
    if len(x) <= _MOST_TOKENS:
        return x
    order = torch.randperm(len(x), generator=torch.Generator("cpu").manual_seed(seed), device="cpu")
    return x[order[:_MOST_TOKENS].to(x.device)]


@dataclass(eq=False)
class Group:
    """Layers that have had the same inputs so far."""

    names: set[str]
    moments: HessianAccumulator | None
    """None during a rehearsal, which only finds the groups."""
    calls: int = 0
    latest: tuple[int, Tensor | None] | None = None
    """The fingerprint and the values of an input that so far only the layers in `arrived` have received."""
    arrived: set[str] = field(default_factory=set)


class Groups:
    def __init__(self, new_moments: Callable[[str], HessianAccumulator | None]) -> None:
        self._new_moments = new_moments
        self._of: dict[str, Group] = {}
        self._by_first_input: dict[int, Group] = {}

    def add(self, names: Iterable[str], moments: HessianAccumulator | None) -> Group:
        group = Group(set(names), moments)
        self._of.update(dict.fromkeys(group.names, group))
        return group

    def observe(self, name: str, x: Tensor, weight: float = 1.0) -> None:
        """Take one input of a layer. `weight` is how much it counts in the Hessian."""
        mark = fingerprint(name, x)
        if name not in self._of:
            if (known := self._by_first_input.get(mark)) and known.calls == 1 and not known.latest:
                known.names.add(name)
                self._of[name] = known
                return
            self._by_first_input[mark] = self.add([name], self._new_moments(name))
        group = self._of[name]
        if group.latest and (name in group.arrived or group.latest[0] != mark):
            self._count(group)
            group = self._of[name]
        if not group.latest:
            values = _sampled(x, group.calls) if group.moments else None
            if values is not None and weight != 1:
                values = values * math.sqrt(weight)
            group.latest = (mark, x.clone() if values is x and len(group.names) > 1 else values)
        group.arrived.add(name)
        if group.arrived == group.names:
            self._count(group)

    def _count(self, group: Group) -> None:
        if absent := group.names - group.arrived:
            self.add(absent, group.moments and group.moments.copy()).calls = group.calls
        if group.moments and group.latest and group.latest[1] is not None:
            group.moments.add(group.latest[1])
        group.names, group.arrived, group.latest, group.calls = group.arrived, set(), None, group.calls + 1

    def finished(self) -> list[Group]:
        for group in dict.fromkeys(self._of.values()):
            if group.latest:
                self._count(group)
        return list(dict.fromkeys(self._of.values()))
