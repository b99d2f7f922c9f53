"""Turn rules and a preset into a decision for every layer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..backends import PackedBackend, QuantBackend
from ..errors import QuantError, some
from ..registry import build_backend
from .names import Names
from .presets import Preset

KEEP = "keep"
DEFAULT_METHOD = "comfy_kitchen_int8_w8a8"


@dataclass(frozen=True)
class Layer:
    name: str
    shape: tuple[int, int]
    is_table: bool = False
    is_fp8: bool = False
    is_quantized: bool = False
    obstacle: str = ""
    """Why no method can take the layer, if so."""
    width_is_read: bool = False
    """ComfyUI recognises the model by this weight's stored width."""

    @property
    def is_stand_in(self) -> bool:
        """Quantized in a way that no method starts from, so that a plan for it is meant for its float source."""
        return self.is_quantized and not self.is_fp8


@dataclass(frozen=True)
class Rule:
    method: str
    options: Mapping[str, Any] = field(default_factory=dict)
    targets: Names = field(default_factory=Names)
    excludes: Names = field(default_factory=Names)
    fitted: bool = False
    """Made by Fit to Memory. Such rules may keep every layer, since a model may fit as it is."""
    budget: int = 0
    """The bytes that Fit to Memory promised not to exceed."""
    origin: str = field(default="", compare=False)
    """Its place in a rules file, for messages."""

    def backend(self) -> QuantBackend | None:
        """None for `keep`. Raises for an unknown method or option."""
        return None if self.method == KEEP else build_backend(self.method, self.options)

    def selects(self, name: str) -> bool:
        return (not self.targets or self.targets.matches(name)) and not self.excludes.matches(name)


@dataclass(frozen=True)
class Decision:
    layer: Layer
    method: str = ""
    backend: QuantBackend | None = None
    reason: str = ""
    """Why the layer is left as it is, when there is no backend."""
    claimed: bool = False
    """One of the rules selects the layer, so the main method has no say."""


@dataclass(frozen=True)
class Plan:
    decisions: list[Decision]
    warnings: list[str]


def _label(rule: Rule, number: int) -> str:
    place = f"{rule.origin}: " if rule.origin else ""
    return f"rule {number} ({place}{rule.method} on {rule.targets or 'all layers'})"


def _claims(layers: Sequence[Layer], rules: Sequence[Rule], protected: Mapping[str, str]) -> dict[str, int]:
    """The index of the rule that takes each layer. Only a rule that names its targets can take a protected one."""
    claims: dict[str, int] = {}
    for index, rule in enumerate(rules):
        names = [x.name for x in layers if rule.selects(x.name) and (rule.targets or x.name not in protected)]
        if not names:
            raise QuantError(
                f"No layer is left for {_label(rule, index + 1)}. Shorten its exclude_modules, or remove the rule."
            )
        if clash := next((name for name in names if name in claims), None):
            other = claims[clash]
            raise QuantError(
                f"Rules overlap: {_label(rules[other], other + 1)} and {_label(rule, index + 1)} both select "
                f"{some(name for name in names if claims.get(name) == other)}. "
                "Narrow one rule's target_modules, or add those layers to its exclude_modules."
            )
        claims.update(dict.fromkeys(names, index))
    return claims


def _decide(layer: Layer, rule: Rule, backend: QuantBackend, named: bool) -> Decision:
    if layer.is_table:  # A look-up needs a layout that is stored by row.
        rule = Rule(DEFAULT_METHOD)
        backend = build_backend(DEFAULT_METHOD, {})
    if reason := backend.unfit(layer.shape):
        return Decision(layer, reason=f"shape does not fit: {reason}")
    if layer.is_fp8 and layer.is_quantized and "fp8" in rule.method:
        return Decision(layer, reason="already quantized to fp8")
    if layer.width_is_read and not named and getattr(backend.config, "narrows", False):
        return Decision(layer, reason="ComfyUI recognises the model by this layer's width, which packing would change")
    return Decision(layer, rule.method, backend)


def make_plan(
    layers: Sequence[Layer], main: Rule, rules: Sequence[Rule], preset: Preset | None, device: torch.device | None
) -> Plan:
    """Settle everything that can go wrong before any work. `main` takes the layers that no rule claims.

    Without a device, the plan is only for its sizes.
    """
    names = [layer.name for layer in layers]
    warnings = []
    backends = [rule.backend() for rule in (*rules, main)]
    for rule, backend in zip((*rules, main), backends, strict=True):
        if backend is not None and device is not None:
            backend.validate_environment()
            backend.validate_device(device)
        if unmatched := rule.targets.unmatched(names):
            raise QuantError(f"In {rule.origin or 'target_modules'}, " + " ".join(unmatched))
        warnings += [f"In {rule.origin or 'exclude_modules'}, {text}" for text in rule.excludes.unmatched(names)]

    reasons = {x.name: preset.protects(x.name, x.shape) for x in layers if preset and not x.is_table}
    protected = {name: reason for name, reason in reasons.items() if reason}
    claims = _claims(layers, rules, protected)
    decisions = []
    for layer in layers:
        index = claims.get(layer.name)
        rule, backend = (main, backends[-1]) if index is None else (rules[index], backends[index])
        if layer.obstacle:
            decision = Decision(layer, reason=layer.obstacle)
        elif layer.is_stand_in:
            decision = Decision(layer, reason="already quantized; use Dequantize Once to start again")
        elif backend is None:
            decision = Decision(layer, reason="kept" if index is None else f"kept by rule {index + 1}")
        elif rule.excludes.matches(layer.name):
            decision = Decision(layer, reason="excluded by exclude_modules")
        elif not rule.selects(layer.name):
            decision = Decision(layer, reason="not in target_modules")
        elif index is None and layer.name in protected:
            decision = Decision(layer, reason=protected[layer.name])
        else:
            decision = _decide(layer, rule, backend, named=index is not None and bool(rule.targets))
        decisions.append(replace(decision, claimed=index is not None))

    may_be_empty = any(rule.fitted for rule in (*rules, main))
    if not may_be_empty and not any(d.backend or d.reason.startswith("already quantized") for d in decisions):
        raise QuantError(_nothing_left(decisions))
    if from_fp8 := [d.layer.name for d in decisions if d.backend and d.layer.is_fp8]:
        warnings.append(f"{len(from_fp8)} layers start from fp8, and their error is measured against that.")
    return Plan(decisions, warnings + drawbacks((d.layer.name, d.layer.shape[1], d.backend) for d in decisions))


def drawbacks(layers: Iterable[tuple[str, int, QuantBackend | None]]) -> list[str]:
    """Warnings, from each layer's name, number of inputs and backend."""
    found: dict[str, list[str]] = {}
    for name, columns, backend in layers:
        if isinstance(backend, PackedBackend) and (drawback := backend.config.drawback(columns)):
            found.setdefault(drawback, []).append(name)
    return [f"in {some(names, 2)}, {drawback}." for drawback, names in found.items()]


def _nothing_left(decisions: Sequence[Decision]) -> str:
    groups: dict[str, list[str]] = {}
    for decision in decisions:
        groups.setdefault(decision.reason, []).append(decision.layer.name)
    causes = "; ".join(f"{some(names, 2)}: {reason}" for reason, names in list(groups.items())[:6])
    return (
        f"The selection leaves no layer to quantize ({causes}). Widen target_modules, shorten exclude_modules, "
        "turn protect_sensitive off, or choose a method that fits these shapes."
    )
