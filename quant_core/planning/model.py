"""Describes a model for the planner: its layers and their sizes, without any weight."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ..families import TEXT_ENCODER, Family
from .plan import Decision, Layer, Plan, Recipe, make_plan


@dataclass(frozen=True)
class Model:
    """A model's layers, sizes and family, which are all that a plan is made from."""

    layers: Sequence[Layer]
    sizes: Mapping[str, int]
    """The bytes of each layer's weight if it is left as it is."""
    size: int
    """The bytes of the whole model."""
    family: Family | None

    @property
    def is_encoder(self) -> bool:
        return self.family is TEXT_ENCODER

    def plan(self, recipe: Recipe, device: torch.device | None = None) -> Plan:
        return make_plan(self.layers, recipe.main, recipe.rules, self.family, device, recipe.protect)

    def weight_bytes(self, decision: Decision) -> int:
        """Return the weight's bytes under this decision.

        Some scales take the weight's dtype. That is unknown for an fp8 source, so float32 is assumed.
        """
        layer, size = decision.layer, self.sizes[decision.layer.name]
        if decision.backend is None:
            return size
        dtype = torch.bfloat16 if size == 2 * math.prod(layer.shape) else torch.float32
        return decision.backend.weight_bytes(layer.shape, dtype)

    def size_under(self, plan: Plan) -> int:
        return self.size + sum(self.weight_bytes(decision) - self.sizes[decision.layer.name] for decision in plan.work)
