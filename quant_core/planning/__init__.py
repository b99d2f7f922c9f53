"""Planning: which layer gets which method, and why. Nothing here touches a weight."""

from .names import Names
from .plan import Decision, Layer, Plan, Rule, make_plan
from .presets import GENERIC, PRESETS, TEXT_ENCODER, Preset, preset_for

__all__ = [
    "GENERIC",
    "PRESETS",
    "TEXT_ENCODER",
    "Decision",
    "Layer",
    "Names",
    "Plan",
    "Preset",
    "Rule",
    "make_plan",
    "preset_for",
]
