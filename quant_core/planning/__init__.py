"""This package decides which layer gets which method, and why. Nothing here touches a weight."""

from .names import Names
from .plan import Decision, Layer, Plan, Reason, Recipe, Rule, make_plan

__all__ = ["Decision", "Layer", "Names", "Plan", "Reason", "Recipe", "Rule", "make_plan"]
