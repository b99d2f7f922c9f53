"""Leaves in float the unbalanced layers, whose weight columns differ too much in magnitude to share a scale.

A layer that takes two concatenated inputs of very different magnitude learns small weights for the large input. One
scale per row then rounds those weights coarsely, and the large input multiplies their error. This can be seen from the
weight alone, without a calibration.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..backends import PackedBackend
from ..errors import some
from ..planning import Decision, Layer, Plan, Reason
from ..support.columns import UNBALANCED, imbalance

_SHARE_OF_SIZE = 0.05
"""The most that protecting more than one layer may add to the size of the quantized layers."""


def _quantized_bytes(decision: Decision) -> int:
    assert decision.backend is not None
    return decision.backend.weight_bytes(decision.layer.shape, torch.bfloat16)


class FloatAllowance:
    """The bytes that may be spent on leaving layers in float, counted at 16 bits.

    The first is always allowed, unless it is the only layer.
    """

    def __init__(self, work: Sequence[Decision]) -> None:
        self._left, self._is_first = _SHARE_OF_SIZE * sum(map(_quantized_bytes, work)), len(work) > 1

    def spend_on(self, decision: Decision) -> bool:
        """Return whether the layer may stay in float, and if so, subtract its cost."""
        cost = 2 * math.prod(decision.layer.shape) - _quantized_bytes(decision)
        if cost > self._left and not self._is_first:
            return False
        self._left, self._is_first = self._left - cost, False
        return True


def unprotected_warning(names: Sequence[str]) -> str:
    return (
        f"{some(names)} have weight columns of very different size, so quantizing them may harm the output. They were "
        "quantized anyway, to keep the model small. If the result is poor, turn on the method's balance_columns, "
        "exclude them, or use Auto Quantize with clip connected."
    )


def needs_protection(decision: Decision) -> bool:
    """Return whether uneven columns would be a reason to leave the layer in float."""
    is_balanced = isinstance(decision.backend, PackedBackend) and decision.backend.config.is_balanced
    return not (decision.named or decision.layer.is_table or is_balanced)


def protect_unbalanced(plan: Plan, rows_of: Callable[[Layer], Tensor | None]) -> Plan:
    """Return the plan with its unbalanced layers in float, the worst first. A layer that the user named is exempt."""
    free = [d for d in plan.work if plan.protect and needs_protection(d)]
    ratios = {d.layer.name: imbalance(rows) for d in free if (rows := rows_of(d.layer)) is not None}
    unbalanced = sorted(
        (d for d in free if ratios.get(d.layer.name, 0) > UNBALANCED), key=lambda d: -ratios[d.layer.name]
    )
    if not unbalanced:
        return plan
    allowance = FloatAllowance(plan.work)
    protected = {decision.layer.name for decision in unbalanced if allowance.spend_on(decision)}
    decisions = [
        replace(d, method="", backend=None, reason=Reason.UNBALANCED) if d.layer.name in protected else d
        for d in plan.decisions
    ]
    rest = [decision.layer.name for decision in unbalanced if decision.layer.name not in protected]
    return replace(plan, decisions=decisions, warnings=[*plan.warnings, *([unprotected_warning(rest)] if rest else [])])
