"""The allocator: which format each layer gets, so that a model fits a size with the least noise in its output.

Auto Quantize, Fit to Memory and `--size-gb` all use it. The problem is a multiple-choice knapsack, and the solution is
the greedy one by marginal gain (Fox, 1966, "Discrete optimization via marginal analysis"). The effects are estimates,
so that solution has to beat the uniform plan of its size by a margin.
"""

import heapq
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from ..errors import QuantError, format_size, typable_gib
from ..support.vocabulary import input_name
from .formats import INT8, typical_noise
from .model import Model
from .plan import KEEP, Decision, Layer, Plan, Reason, Recipe, Rule, decide

_DEPENDS_ON_METHOD = (None, Reason.UNFIT, Reason.WIDTH_IS_READ, Reason.SCALED_FP8)
_MARGIN = 1.2
"""A mixed plan seems better than it is, since it takes bits from the layers whose effects were underestimated."""


@dataclass(frozen=True)
class Choice:
    rule: Rule
    size: int
    effect: float = 0.0
    """The noise that it adds to the model's output, as a share of the output's power."""


Weigh = Callable[[Layer, Sequence[Choice]], list[Choice]]
"""Gives a layer's choices with their effects."""


@dataclass(frozen=True)
class LayerChoices:
    """The choices for each layer that neither a rule nor the preset decides."""

    base: Plan
    """It holds the decisions for all other layers."""
    choices: Mapping[str, Sequence[Choice]]
    fixed: int
    """The bytes of everything else in the model."""

    @classmethod
    def of(
        cls, model: Model, recipe: Recipe, formats: Sequence[Rule], for_tables: Sequence[Rule] = (INT8,)
    ) -> "LayerChoices":
        """The main rule of the recipe only says which layers are free. Each of them may also stay as it is."""
        base = model.plan(replace(recipe, main=replace(recipe.main, method=INT8.method, options={})))
        built = [replace(rule, built=rule.backend()) for rule in formats]
        for backend in filter(None, (rule.built for rule in built)):
            backend.validate_environment()
        decisions, choices = [], {}
        for decision in base.decisions:
            if not decision.claimed and decision.reason in _DEPENDS_ON_METHOD:
                layer = decision.layer
                tried = [(rule, decide(layer, rule)) for rule in (for_tables if layer.is_table else built)]
                if fitting := [Choice(rule, model.weight_bytes(made)) for rule, made in tried if made.backend]:
                    choices[layer.name] = [Choice(Rule(KEEP), model.sizes[layer.name]), *fitting]
                decision = Decision(layer, reason=Reason.FITS) if fitting else tried[0][1]
            decisions.append(decision)
        base = replace(base, decisions=decisions, may_be_empty=True)
        return cls(base, choices, model.size_under(base) - sum(model.sizes[name] for name in choices))

    def size_of(self, chosen: Mapping[str, Choice]) -> int:
        return self.fixed + sum(choice.size for choice in chosen.values())

    @property
    def smallest(self) -> int:
        return self.fixed + sum(min(choice.size for choice in choices) for choices in self.choices.values())

    def only(self, wanted: Callable[[str, Choice], bool]) -> "LayerChoices":
        """The menu with these choices alone. A layer that would be left with none keeps all that it has."""
        kept = {name: [c for c in choices if wanted(name, c)] or choices for name, choices in self.choices.items()}
        return replace(self, choices=kept)

    def with_methods(self, methods: Collection[str]) -> "LayerChoices":
        """A token table is only looked up, so it keeps all its choices."""
        tables = {decision.layer.name for decision in self.base.decisions if decision.layer.is_table}
        return self.only(lambda name, choice: choice.rule.method in methods or name in tables)

    def avoiding(self, slow: Collection[Rule], budget: int) -> "LayerChoices":
        """The menu without the slow formats, if the model can fit without them."""
        fast = self.only(lambda name, choice: choice.rule not in slow)
        return fast if fast.smallest <= budget else self

    def require_fit(self, budget: int, advice: str = "") -> None:
        if self.smallest > budget:
            raise too_small(budget, self.smallest, advice)

    def weighed(self, weigh: Weigh, advance: Callable[[float], object] = lambda share: None) -> "LayerChoices":
        """The menu with the effect of each choice. `advance` is told what share of the work is done."""
        choices = {}
        for layer in (decision.layer for decision in self.base.decisions if decision.layer.name in self.choices):
            choices[layer.name] = weigh(layer, self.choices[layer.name])
            advance(len(choices) / len(self.choices))
        return replace(self, choices=choices)

    def allocate(self, budget: int) -> dict[str, Choice]:
        return allocate(self.choices, budget - self.fixed)

    def plan(self, chosen: Mapping[str, Rule]) -> Plan:
        rules = {name: rule for name, rule in chosen.items() if rule.method != KEEP}
        decisions = [decide(d.layer, rules[d.layer.name]) if d.layer.name in rules else d for d in self.base.decisions]
        return replace(self.base, decisions=decisions)


def too_small(budget: int, smallest: int, advice: str = "") -> QuantError:
    name = input_name("size_gb")
    least = f"{name} of {typable_gib(smallest)}" if name else f"budget of {smallest} bytes"
    return QuantError(
        f"The model does not fit in {format_size(budget)}. The smallest possible size is {format_size(smallest)}: "
        f"give a {least} or more. {advice}".strip()
    )


def by_size_alone(layer: Layer, choices: Sequence[Choice]) -> list[Choice]:
    """Effects where none was measured. The layers end on two neighbouring rungs, with the small ones on the higher."""
    return [replace(c, effect=math.prod(layer.shape) ** 0.9 * typical_noise(c.rule)) for c in choices]


def _best_upgrade(choices: Sequence[Choice], now: Choice, room: int) -> tuple[float, Choice] | None:
    """The larger choice that fits and removes most noise for each added byte, with that gain."""
    larger = [choice for choice in choices if 0 < choice.size - now.size <= room and choice.effect <= now.effect]
    gains = [((now.effect - choice.effect) / (choice.size - now.size), choice) for choice in larger]
    return max(gains, key=lambda gain: gain[0], default=None)


def total_effect(chosen: Mapping[str, Choice]) -> float:
    return sum(choice.effect for choice in chosen.values())


def _smallest(choices: Sequence[Choice]) -> Choice:
    return min(choices, key=lambda choice: (choice.size, choice.effect))


def _uniform(menu: Mapping[str, Sequence[Choice]], method: str) -> dict[str, Choice]:
    """The method for every layer that can take it, and the smallest choice for the others."""
    return {
        name: _smallest([choice for choice in choices if choice.rule.method == method] or choices)
        for name, choices in menu.items()
    }


def allocate(menu: Mapping[str, Sequence[Choice]], budget: int) -> dict[str, Choice]:
    """No layer gets less than in the best uniform plan that fits, unless that is clearly better."""
    mixed = _upgraded(menu, {name: _smallest(choices) for name, choices in menu.items()}, budget)
    methods = sorted({choice.rule.method for choices in menu.values() for choice in choices})
    plans = (_uniform(menu, method) for method in methods)
    fitting = [plan for plan in plans if sum(choice.size for choice in plan.values()) <= budget]
    if not fitting:
        return mixed
    even = _upgraded(menu, min(fitting, key=total_effect), budget)
    return mixed if _MARGIN * total_effect(mixed) < total_effect(even) else even


def _upgraded(menu: Mapping[str, Sequence[Choice]], start: Mapping[str, Choice], budget: int) -> dict[str, Choice]:
    chosen = dict(start)
    room = budget - sum(choice.size for choice in chosen.values())
    upgrades: list[tuple[float, str, Choice]] = []

    def offer(name: str) -> None:
        if found := _best_upgrade(menu[name], chosen[name], room):
            heapq.heappush(upgrades, (-found[0], name, found[1]))

    # Each layer offers its best upgrade. The best of all is taken if it still fits, and its layer offers the next.
    for name in menu:
        offer(name)
    while upgrades:
        _, name, choice = heapq.heappop(upgrades)
        if choice.size - chosen[name].size <= room:
            room, chosen[name] = room - (choice.size - chosen[name].size), choice
        offer(name)
    return chosen
