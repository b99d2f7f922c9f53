"""The allocator chooses each layer's format, so that a model fits a size with the least noise in its output.

Auto Quantize, Fit to Memory and `--size-gb` all use it. The problem is a multiple-choice knapsack, and it is solved
greedily by marginal analysis (B. Fox, 1966, "Discrete Optimization via Marginal Analysis"): start from the smallest
formats, and keep taking the upgrade that removes the most noise per added byte. The noise of each choice is only an
estimate, so the result is used only if it beats the best uniform plan of its size by a margin.
"""

import heapq
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from ..errors import QuantError, format_size, typable_gib
from ..families import TEXT_ENCODER
from ..support.vocabulary import input_name
from .formats import INT8, typical_noise
from .model import Model
from .plan import KEEP, Decision, Layer, Plan, Reason, Recipe, Rule, decide

_DEPENDS_ON_METHOD = (None, Reason.UNFIT, Reason.WIDTH_IS_READ, Reason.SCALED_FP8)
_MARGIN, _ENCODER_MARGIN = 1.2, 1.4
"""The factor by which a mixed plan's noise must be lower than a uniform plan's.

A mixed plan seems better than it is, because it takes bits from the layers whose noise was underestimated.
A text encoder's estimates rest on far fewer tokens: on T5-base, a predicted factor of 1.2 gained nothing.
"""
_BALANCING_MARGIN = 1.1
"""The factor by which balanced columns must lower a plan's noise."""


@dataclass(frozen=True)
class Choice:
    """One format that a layer could get, with its size in bytes."""

    rule: Rule
    size: int
    effect: float = 0.0
    """The noise that it adds to the model's output, as a share of the output's power."""


Weigh = Callable[[Layer, Sequence[Choice]], list[Choice]]
"""A function that returns a layer's choices with their effects filled in."""


@dataclass(frozen=True)
class LayerChoices:
    """The choices for each layer that neither a rule nor the preset decides."""

    base: Plan
    """The plan that holds the decisions for all other layers."""
    choices: Mapping[str, Sequence[Choice]]
    fixed: int
    """The bytes of everything else in the model."""

    @classmethod
    def of(
        cls, model: Model, recipe: Recipe, formats: Sequence[Rule], for_tables: Sequence[Rule] = (INT8,)
    ) -> "LayerChoices":
        """List the formats that fit each layer which the recipe's main rule would take. Each may also stay as it is."""
        base = model.plan(replace(recipe, main=replace(recipe.main, method=INT8.method, options={})))
        built = [replace(rule, built=rule.backend()) for rule in formats]
        for backend in filter(None, (rule.built for rule in built)):
            backend.validate_environment()
        decisions, choices = [], {}
        for decision in base.decisions:
            if not decision.claimed and decision.reason in _DEPENDS_ON_METHOD:
                layer = decision.layer
                tried = [(rule, decide(layer, rule)) for rule in (for_tables if layer.is_table else built)]
                if fitting := [Choice(rule, model.weight_bytes(decided)) for rule, decided in tried if decided.backend]:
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
        """Return only the wanted choices. A layer that would have none left keeps all of its choices."""
        kept = {name: [c for c in choices if wanted(name, c)] or choices for name, choices in self.choices.items()}
        return replace(self, choices=kept)

    def with_methods(self, methods: Collection[str]) -> "LayerChoices":
        """Return only the choices with these methods. A token table needs no fast kernel, so it keeps them all."""
        tables = {decision.layer.name for decision in self.base.decisions if decision.layer.is_table}
        return self.only(lambda name, choice: choice.rule.method in methods or name in tables)

    def avoiding(self, slow: Collection[Rule], budget: int) -> "LayerChoices":
        """Return the choices without the slow formats, if the model can fit without them."""
        fast = self.only(lambda name, choice: choice.rule not in slow)
        return fast if fast.smallest <= budget else self

    def require_fit(self, budget: int, advice: str = "") -> None:
        if self.smallest > budget:
            raise too_small(budget, self.smallest, advice)

    def weighed(self, weigh: Weigh, advance: Callable[[float], object] = lambda share: None) -> "LayerChoices":
        """Return the choices with their effects filled in. `advance` gets the share of the work that is done."""
        choices = {}
        for layer in (decision.layer for decision in self.base.decisions if decision.layer.name in self.choices):
            choices[layer.name] = weigh(layer, self.choices[layer.name])
            advance(len(choices) / len(self.choices))
        return replace(self, choices=choices)

    def allocate(self, budget: int) -> dict[str, Choice]:
        """Return the best choices that fit. Balanced columns must gain enough to be worth needing our own loader."""
        margin = _ENCODER_MARGIN if self.base.family is TEXT_ENCODER else _MARGIN
        chosen = allocate(self.choices, budget - self.fixed, margin)
        unbalanced = self.only(lambda name, choice: not choice.rule.is_balanced)
        if unbalanced.smallest > budget or not any(choice.rule.is_balanced for choice in chosen.values()):
            return chosen
        plain = allocate(unbalanced.choices, budget - self.fixed, margin)
        return chosen if _BALANCING_MARGIN * total_effect(chosen) < total_effect(plain) else plain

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
    """Estimate effects from the layer's size, for use where none was measured.

    The allocator then gives all layers one of two neighbouring formats, and the small layers the better one.
    """
    return [replace(c, effect=math.prod(layer.shape) ** 0.9 * typical_noise(c.rule)) for c in choices]


def _best_upgrade(choices: Sequence[Choice], current: Choice, spare_bytes: int) -> tuple[float, Choice] | None:
    """Return the noise removed per added byte, and the choice, for the best larger choice that still fits."""
    larger = [
        choice
        for choice in choices
        if 0 < choice.size - current.size <= spare_bytes and choice.effect <= current.effect
    ]
    gains = [((current.effect - choice.effect) / (choice.size - current.size), choice) for choice in larger]
    return max(gains, key=lambda gain: gain[0], default=None)


def total_effect(chosen: Mapping[str, Choice]) -> float:
    return sum(choice.effect for choice in chosen.values())


def _smallest(choices: Sequence[Choice]) -> Choice:
    return min(choices, key=lambda choice: (choice.size, choice.effect))


def _uniform(choices_by_layer: Mapping[str, Sequence[Choice]], method: str) -> dict[str, Choice]:
    """Return the plan that gives this method to every layer that can take it, and the smallest to the others."""
    return {
        name: _smallest([choice for choice in choices if choice.rule.method == method] or choices)
        for name, choices in choices_by_layer.items()
    }


def allocate(
    choices_by_layer: Mapping[str, Sequence[Choice]], budget: int, margin: float = _MARGIN
) -> dict[str, Choice]:
    """Return one choice for each layer, with as little total effect as can be found within `budget` bytes."""
    # 1. The mixed plan: start every layer at its smallest format, and spend the budget by marginal analysis.
    smallest = {name: _smallest(choices) for name, choices in choices_by_layer.items()}
    mixed = _upgraded(choices_by_layer, smallest, budget)

    # 2. Find the uniform plans, with one method for all layers, that fit the budget.
    methods = sorted({choice.rule.method for choices in choices_by_layer.values() for choice in choices})
    plans = (_uniform(choices_by_layer, method) for method in methods)
    fitting = [plan for plan in plans if sum(choice.size for choice in plan.values()) <= budget]
    if not fitting:
        return mixed

    # 3. The cautious plan: start from the best uniform plan, and spend what is left in the same way.
    cautious = _upgraded(choices_by_layer, min(fitting, key=total_effect), budget)

    # 4. Only the mixed plan can take a layer below the uniform format, so it has to be clearly better.
    return mixed if margin * total_effect(mixed) < total_effect(cautious) else cautious


def _upgraded(
    choices_by_layer: Mapping[str, Sequence[Choice]], start: Mapping[str, Choice], budget: int
) -> dict[str, Choice]:
    """Spend the budget greedily, starting from these choices. This is Fox's marginal analysis."""
    chosen = dict(start)
    spare_bytes = budget - sum(choice.size for choice in chosen.values())
    upgrades: list[tuple[float, str, Choice]] = []

    def queue_upgrade(name: str) -> None:
        if upgrade := _best_upgrade(choices_by_layer[name], chosen[name], spare_bytes):
            gain, choice = upgrade
            heapq.heappush(upgrades, (-gain, name, choice))

    # Queue each layer's best upgrade, ordered by the noise that it removes per added byte.
    for name in choices_by_layer:
        queue_upgrade(name)
    while upgrades:
        # Take the best upgrade of all, unless others have used up the bytes that it needs.
        _, name, choice = heapq.heappop(upgrades)
        if choice.size - chosen[name].size <= spare_bytes:
            spare_bytes -= choice.size - chosen[name].size
            chosen[name] = choice
        # Either way, queue that layer's best upgrade for the bytes that are left.
        queue_upgrade(name)
    return chosen
