"""Planning: which layer gets which method, and why. Nothing here touches a weight."""

from .names import Names
from .plan import Decision, Layer, Plan, Reason, Recipe, Rule, make_plan
from .presets import GENERIC, PRESETS, TEXT_ENCODER, Preset, preset_for, preset_named

__all__ = [
    "GENERIC",
    "PRESETS",
    "TEXT_ENCODER",
    "Decision",
    "Layer",
    "Names",
    "Plan",
    "Preset",
    "Reason",
    "Recipe",
    "Rule",
    "make_plan",
    "preset_for",
    "preset_named",
]
